import json
import multiprocessing
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mmengine.dataset import DefaultSampler
from mmengine.evaluator import Evaluator
from mmengine.model import BaseModel
from mmengine.runner import Runner

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.data import SEVIRDataset, to_unit, write_storms
from openstl_llmdiff.evaluation import CRPSMetric, CSIMetric, MSEMetric, VerificationMetric, score

METRICS = [{"type": name} for name in ("CSIMetric", "MSEMetric", "CRPSMetric")]


def make_samples(count, members=3):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "forecast": torch.rand(members, 2, 1, 8, 8, generator=generator),
            "truth": torch.randint(256, (2, 1, 8, 8), generator=generator, dtype=torch.uint8),
        }
        for _ in range(count)
    ]


def score_samples(samples):
    ensemble, truth = (torch.stack([s[key] for s in samples]).squeeze(-3) for key in ("forecast", "truth"))
    return score(ensemble * 255, truth)


def expected(samples):
    scores = score_samples(samples)
    return pytest.approx({f"forecast/{name}": value for name, value in scores.items()}, rel=1e-12)


@pytest.mark.parametrize("members", [1, 3])
def test_an_evaluator_gives_the_scores_of_the_whole_set_and_then_starts_afresh(members):
    samples, evaluator = make_samples(7, members), Evaluator(METRICS)
    assert evaluator.offline_evaluate(samples, chunk_size=3) == expected(samples)
    assert evaluator.offline_evaluate(samples[:2]) == expected(samples[:2])


def test_each_field_has_its_own_results():
    truth = torch.zeros(1, 1, 1, 1, dtype=torch.uint8)
    sample = {
        "truth": truth,
        "stage1": torch.full((1, 1, 1, 1, 1), 0.5),
        "forecast": torch.full((1, 1, 1, 1, 1), 1.5),
    }
    results = Evaluator([MSEMetric(), MSEMetric(field="stage1")]).offline_evaluate([sample])
    assert results == {"forecast/mse": 1, "forecast/mae": 1, "stage1/mse": 0.25, "stage1/mae": 0.5}


@pytest.mark.parametrize("members", [1, 3, 10])
def test_every_code_survives_the_model_scale_and_the_scorer(members):
    truth = torch.arange(256).to(torch.uint8).reshape(1, 1, 16, 16)
    sample = {"truth": truth, "forecast": to_unit(truth).expand(members, 1, 1, 16, 16)}
    results = Evaluator(METRICS).offline_evaluate([sample])
    assert [results[f"forecast/{name}"] for name in ("csi_m", "mse", "crps")] == [1, 0, 0]


@pytest.mark.parametrize("kind", [CSIMetric, MSEMetric, CRPSMetric])
def test_state_does_not_grow_with_the_samples(kind):
    metric, sizes = kind(), []
    for count in (3, 100):
        metric.process(None, make_samples(count))
        sizes.append(len(pickle.dumps(metric)))
    assert sizes[1] < 1.1 * sizes[0]


def evaluate_as_rank(rank, folder, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", timedelta(seconds=60), world_size=3, rank=rank)
    evaluator, results = Evaluator(METRICS), []
    for size, round_up in cases:
        samples = make_samples(size)
        evaluator.process([samples[i] for i in DefaultSampler(samples, seed=1, round_up=round_up)])
        results.append(evaluator.evaluate(size))
    metric, samples = VerificationMetric(), make_samples(4)
    for i in DefaultSampler(samples, seed=1, round_up=True):
        metric.process({"id": [f"event{i // 3}:{i}"]}, [samples[i]])
    metric.evaluate(4)
    results.append(metric.total.scores(metric.total.events.stacked())["crps"].tolist())
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_three_ranks_agree_with_one_whether_padded_or_left_without_a_sample(tmp_path):
    cases = [(size, round_up) for size in (1, 2, 6, 7, 8) for round_up in (False, True)]
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=evaluate_as_rank, args=(r, tmp_path, cases), daemon=True) for r in range(3)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
    first, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))
    assert others == [first, first]
    events = [score_samples(part)["crps"] for part in (make_samples(4)[:3], make_samples(4)[3:])]
    assert first.pop() == pytest.approx(events, rel=1e-12)
    assert first == [expected(make_samples(size)) for size, _ in cases]


def test_more_samples_than_the_dataset_has_or_none_are_errors():
    metric = CSIMetric()
    metric.process(None, make_samples(3))
    with pytest.raises(ConfigError, match="saw 3 samples of a dataset of 2"):
        metric.evaluate(2)
    with pytest.raises(DataError, match="No sample"):
        metric.evaluate(2)


def test_a_field_that_the_model_lacks_is_named():
    with pytest.raises(ConfigError, match=r"'stage1'.* forecast, truth"):
        CRPSMetric(field="stage1").process(None, make_samples(1))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("forecast", lambda x: x[0], r"\(M, T, C, H, W\)"),
        ("forecast", lambda x: x.to(torch.uint8), "floats on 0..1"),
        ("truth", lambda x: x / 255, "uint8 codes"),
        ("forecast", lambda x: x * torch.nan, "NaN"),
    ],
)
def test_a_sample_in_another_form_is_refused(key, change, message):
    (sample,) = make_samples(1)
    with pytest.raises(DataError, match=message):
        CSIMetric().process(None, [sample | {key: change(sample[key])}])


class Persistence(BaseModel):
    def forward(self, observed, target, id, mode):
        pairs = zip(observed, target, strict=True)
        return [{"forecast": to_unit(x[-1]).expand(1, *y.shape), "truth": y} for x, y in pairs]


def test_a_stock_runner_tests_with_the_dataset_and_metrics(tmp_path):
    write_storms(tmp_path, {"test": 5}, size=32)
    dataset = {"root": str(tmp_path), "split": "test", "observed": 4, "predicted": 4}
    loader = {
        "dataset": dict(type="SEVIRDataset", **dataset),
        "sampler": {"type": "DefaultSampler", "shuffle": False},
        "batch_size": 2,
    }
    runner = Runner(
        Persistence(),
        str(tmp_path),
        test_dataloader=loader,
        test_cfg={},
        test_evaluator=METRICS,
        log_level="ERROR",
    )
    errors = [(s["target"].double() - s["observed"][-1]).abs().mean() / 255 for s in SEVIRDataset(**dataset)]
    assert runner.test()["forecast/crps"] == pytest.approx(float(sum(errors)) / 5)

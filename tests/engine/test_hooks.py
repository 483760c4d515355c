import math
import re

import pytest
import torch

from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config
from openstl_llmdiff.engine.hooks import estimate
from openstl_llmdiff.engine.hooks.weights import BestWeightsHook

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def scripted(run_small, watch, weights):
    """Trains with scripted validation scores, and returns the script's notes and the kept weights."""

    def train(hooks, scores, score="forecast/mse", **options):
        runners = []
        watch(runners.append)
        hooks = [*hooks, {"type": "ScriptedScores", "scores": scores, "score": score}]
        result = run_small({"custom_hooks": hooks, "train_cfg.max_epochs": len(scores), **options})
        (script,) = (hook for hook in runners[0].hooks if hasattr(hook, "validated"))
        return script, weights(result)["network.out.weight"]

    return train


def test_the_best_averaged_weights_are_kept_and_training_stops_early(scripted):
    hooks = [
        {"type": "WeightAverageHook", "decay": 0.2},
        {"type": "BestWeightsHook", "score": "forecast/mse", "patience": 2},
    ]
    script, kept = scripted(hooks, [3, 1, 2, math.nan, 0])
    assert len(script.validated) == 4
    assert torch.equal(kept, script.validated[1])
    average = 0
    for decay, weight in zip([0, 1 / 11, 2 / 12, 0.2, 0.2, 0.2], script.updated, strict=False):
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(script.validated[1], average)


def test_the_weights_with_the_highest_probability_of_detection_are_kept(scripted):
    hook = {"type": "BestWeightsHook", "score": "forecast/pod_16"}
    metrics = [{"type": "VerificationMetric"}]
    script, kept = scripted([hook], [0.1, 0.8, 0.7], "forecast/pod_16", val_evaluator=metrics)
    assert torch.equal(kept, script.validated[1])


@pytest.mark.parametrize(
    ("score", "rule", "lower_is_better"),
    [
        *((name, None, True) for name in ("mse", "crps", "brier_74", "loss")),
        *((name, None, False) for name in ("csi_m", "pod_16", "hss_74", "sr_133")),
        ("my_error", "less", True),
        ("my_skill", "greater", False),
    ],
)
def test_a_score_improves_in_its_own_direction(score, rule, lower_is_better):
    assert BestWeightsHook(f"forecast/{score}", rule=rule).lower_is_better is lower_is_better


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"custom_hooks.1.score": "forecast/my_skill"}, "which way forecast/my_skill improves"),
        ({"custom_hooks.1.score": "forecast/bias_16"}, "Neither a lower nor a higher"),
        ({"custom_hooks.1.score": "forecast/spread_skill"}, "Neither a lower nor a higher"),
        ({"custom_hooks.1.score": "forecast/crps"}, "choose from forecast/mse"),
        ({"val_evaluator": [{"type": "MSEMetric"}] * 2}, "MSEMetric both give the score forecast/mse"),
        ({"val_evaluator": [{"type": "MSEMetric", "field": "stage1"}]}, "needs 'stage1'"),
    ],
)
def test_a_validation_that_would_fail_is_refused_before_the_first_update(run_small, watch, options, message):
    watch(lambda runner: pytest.fail("It trained."))
    with pytest.raises(InputError, match=message):
        run_small(options)


def test_two_metrics_with_one_score_are_refused_before_a_test(small_config, tmp_path):
    options = {"model": {"type": "Extrapolation"}, "work_dir": str(tmp_path)}
    config = read_config(small_config, {**options, "test_evaluator": [{"type": "MSEMetric"}] * 2})
    del config["model"]["network"]
    with pytest.raises(InputError, match="both give the score forecast/mse"):
        Scoring(config, None, members=1)


def test_the_best_score_and_the_patience_outlast_a_resume(run_small, watch):
    seen = []

    def kill(runner):
        seen.append(runner.iter)
        if runner.iter == 2:
            raise InterruptedError

    hooks = [{"type": "BestWeightsHook", "score": "forecast/mse", "patience": 2}]
    hooks.append({"type": "ScriptedScores", "scores": list(range(9))})
    options = {"custom_hooks": hooks, "train_cfg.max_epochs": 9, "train_cfg.total_batch": 11}
    watch(kill)
    with pytest.raises(InterruptedError):
        run_small(options)
    run_small(options, resume=True)
    assert seen == [1, 2, 3]


def test_without_validation_the_average_is_kept(run_small, watch, tmp_path, weights):
    averages = []
    watch(
        lambda runner: averages.extend(hook.average[-1] for hook in runner.hooks if hasattr(hook, "average"))
    )
    kept = weights(run_small(dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])))[
        "network.out.bias"
    ]
    last = torch.load(tmp_path / "last.pth")["training"]["weights"]["network.out.bias"]
    assert torch.equal(kept, averages[-1])
    assert not torch.equal(kept, last)


def test_the_time_to_finish_counts_both_stages_and_their_validations(run, monkeypatch, capsys):
    """By a clock on which an update of stage 1, and any one batch of other work, takes a minute."""

    class Clock:
        now = 0

        def perf_counter(self):
            self.now += 60
            return self.now

    def stop(*_, **__):
        raise InterruptedError

    monkeypatch.setattr(estimate, "time", Clock())
    monkeypatch.setattr(estimate.FinishTimeHook, "after_update", stop, raising=False)
    with pytest.raises(InterruptedError):
        run()
    # Stage 1: 5 updates left and 2 validations of 2 batches. Stage 2: 6 updates of 2 batches, and the same.
    times = re.search(
        r"Time to finish: about (\S+) .*\((\S+) for stage 1 and (\S+) for", capsys.readouterr().out
    )
    assert times.groups() == ("0:25:00", "0:09:00", "0:16:00")

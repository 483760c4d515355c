import math

import pytest
import torch
from mmengine.registry import DATASETS, MODELS
from torch.overrides import TorchFunctionMode

from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config, train
from openstl_llmdiff.engine.batches import BatchOrder, Length
from openstl_llmdiff.engine.loop import UpdateLoop
from openstl_llmdiff.methods.base import BaseMethod

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_loader_workers_do_not_change_the_weights(run_small, tmp_path, assert_same_weights):
    assert_same_weights(run_small({"train_dataloader.num_workers": 2}), run_small(folder=tmp_path / "alone"))


def test_accumulation_does_not_change_an_update(run_small, tmp_path, weights):
    exact = {
        "model.network.dropout": 0.0,
        "optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 0.5},
    }
    whole, split = (
        run_small({**exact, "train_dataloader.batch_size": size}, folder=tmp_path / str(size))
        for size in (4, 3)
    )
    torch.testing.assert_close(weights(whole), weights(split))


def test_gradients_are_clipped(run_small, watch):
    seen = []
    watch(lambda runner: seen.append(torch.nn.utils.parameters_to_vector(runner.model.parameters()).detach()))
    optimiser = {"_delete_": True, "type": "SGD", "lr": 2.0}
    clipping = {"optim_wrapper.optimizer": optimiser, "optim_wrapper.clip_grad.max_norm": 0.01}
    run_small({**clipping, "param_scheduler": None})
    assert (seen[1] - seen[0]).norm() == pytest.approx(0.02, rel=1e-3)


def test_an_update_reads_from_the_device_once(run_small, monkeypatch):
    reads, update = [], UpdateLoop._update

    class CountsReads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    def counted_update(loop, batches):
        loaded = [next(batches) for _ in loop.order.slots]
        with CountsReads():
            return update(loop, iter(loaded))

    monkeypatch.setattr(UpdateLoop, "_update", counted_update)
    run_small({"train_dataloader.batch_size": 2})
    assert reads == ["tolist"] * 6


def test_every_epoch_visits_every_sample_in_a_new_order_on_any_number_of_ranks():
    def update(number, ranks):
        length = Length(samples=10, total_batch=4, max_epochs=2, max_iters=number + 1)
        orders = [BatchOrder(length, batch_size=3, seed=0, rank=rank, ranks=ranks) for rank in range(ranks)]
        return sorted(draw for order in orders for batch in order.batches(number) for draw in batch)

    updates = [update(number, ranks=1) for number in range(6)]
    assert updates == [update(number, ranks=3) for number in range(6)]
    samples = [[index for index, _seed in draws] for draws in updates]
    assert set().union(*samples[:3]) == set().union(*samples[3:]) == set(range(10))
    assert samples[:3] != samples[3:]


def test_the_learning_rate_warms_up_for_a_fifth_and_then_follows_a_cosine(run_small, monkeypatch):
    rates = []
    step = torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda self: (rates.append(self.param_groups[0]["lr"]), step(self))
    )
    lengths = {"train_cfg.max_epochs": 4, "train_cfg.max_iters": 10, "train_cfg.val_interval": 4}
    run_small({**lengths, "param_scheduler.warmup": 0.2, "optim_wrapper.optimizer.lr": 0.01})
    cosine = [0.01 * math.cos(math.pi * done / 16) ** 2 for done in range(8)]
    assert rates == pytest.approx([0.005, 0.01, *cosine])


@MODELS.register_module(force=True)
class Gain(BaseMethod):
    """It has no shape or scale, and its samples are single numbers."""

    needs = stream = None

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, before, after, mode):
        losses = (self.gain * before - after).square()
        return {"loss": losses.mean()} if mode == "loss" else [{"loss": loss} for loss in losses]


@DATASETS.register_module(force=True)
class Doublings(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"before": torch.tensor(index + 1.0), "after": torch.tensor(2 * index + 2.0)}


def test_a_method_that_has_no_tiles_or_codes_is_trained_and_validated(small_config, tmp_path, weights):
    config = read_config(small_config, {"work_dir": str(tmp_path), "train_cfg.max_epochs": 8})
    config |= {
        "model": {"type": "Gain"},
        "train_dataloader": {"batch_size": 4, "dataset": {"type": "Doublings", "count": 4}},
        "val_dataloader": {"batch_size": 2, "dataset": {"type": "Doublings", "count": 3}},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 1 / 15}},  # Newton's step
        "val_evaluator": [{"type": "LossMetric"}],
        "custom_hooks": [{"type": "BestWeightsHook", "score": "forecast/loss"}],
    }
    assert weights(train(config))["gain"] == pytest.approx(2)
    with pytest.raises(InputError, match="use llmdiff hindcast"):
        Scoring(config, None, members=1)

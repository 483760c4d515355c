"""Whole experiments of the real OpenSTL. They skip without it."""

import os
import runpy
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from openstl_llmdiff.integrations.openstl import register

# Only its absence is a reason to skip: an installation that lacks a requirement must fail.
pytest.importorskip("openstl", reason="needs OpenSTL")
api = import_module("openstl.api")
utils = import_module("openstl.utils")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::(lightning|pytorch_lightning)")]

EXAMPLES = Path(__file__).parents[2] / "examples" / "openstl"
SMALL = {"stem": {"widths": [4], "scales": [4]}, "levels": {"widths": [8], "feed_forward": [8], "heads": 2}}
REDUCED = {
    **{
        "epoch": 2,
        "stage1_epoch": 1,
        "num_workers": 0,
        "batch_size": 4,
        "sampling": {"steps": 2, "members": 2},
    },
    **{"network": SMALL, "denoiser": SMALL | {"llama": None}},
}
CONVLSTM = {
    **{
        "method": "ConvLSTM",
        "num_hidden": "4",
        "filter_size": 3,
        "stride": 1,
        "patch_size": 4,
        "layer_norm": 0,
    },
    **{"reverse_scheduled_sampling": 0, "scheduled_sampling": 1, "sampling_stop_iter": 10},
    "sampling_changing_rate": 0.1,
}
SIMVP = {"method": "SimVP", "hid_S": 4, "hid_T": 8, "N_S": 2, "N_T": 2}


class DistributedOnCPU(api.BaseExperiment):
    def _init_trainer(self, args, callbacks, strategy):
        options = {"accelerator": "cpu", "devices": 1, "strategy": "ddp", "enable_progress_bar": False}
        return api.exp.Trainer(max_epochs=args.epoch, callbacks=callbacks, **options)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, on_cpu):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # Lightning leaves its seed and its ranks there
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("name", "schedule"), [("Earthformer", "onecycle"), ("LLMDiff", "cosine")])
def test_our_methods_on_openstls_taxibj_loader(name, schedule, tmp_path):
    frames = np.random.default_rng(0).normal(-3, 4, (4, 8, 4, 2, 32, 32))  # the loader gives (x + 1) / 2
    (tmp_path / "data" / "taxibj").mkdir(parents=True)
    names = ("X_train", "Y_train", "X_test", "Y_test")
    np.savez(tmp_path / "data" / "taxibj" / "dataset.npz", **dict(zip(names, frames, strict=True)))
    register()
    settings = vars(utils.create_parser().parse_args([])) | utils.default_parser()
    settings |= utils.load_config(str(EXAMPLES / "LLMDiff.py")) | REDUCED
    settings |= {"method": name, "dataname": "taxibj", "sched": schedule, "value_range": None}
    settings["num_workers"] = 1  # its loaders keep their workers, so they need one
    experiment = DistributedOnCPU(Namespace(**settings))
    experiment.method.metric_list = ["mse", "mae"]  # OpenSTL's SSIM would need lpips
    experiment.train()
    experiment.test()

    folder = tmp_path / "work_dirs" / "Debug"
    forecast, (_, mse) = (np.load(folder / "saved" / f"{name}.npy") for name in ("preds", "metrics"))
    assert forecast.min() < -1
    assert mse == pytest.approx(np.square(forecast - (frames[3] + 1) / 2).sum((2, 3, 4)).mean(), rel=1e-4)
    best = torch.load(folder / "checkpoints" / "best.ckpt", weights_only=True)["state_dict"]
    assert name == "Earthformer" or best["in_stage2"]


@pytest.mark.parametrize("changes", [{}, SIMVP, CONVLSTM], ids=["LLMDiff", "SimVP", "ConvLSTM"])
def test_the_example_runs_our_method_and_openstls_on_our_sevir_dataset(changes, storms, tmp_path):
    settings = REDUCED | changes | {"pre_seq_length": 2, "aft_seq_length": 3}
    lines = [f"{name} = {value!r}" for name, value in settings.items()]
    (tmp_path / "config.py").write_text("\n".join([(EXAMPLES / "LLMDiff.py").read_text(), *lines]))
    runpy.run_path(str(EXAMPLES / "train.py"))["main"](str(tmp_path / "config.py"), str(storms))

    saved = tmp_path / "work_dirs" / "openstl" / "saved"
    forecast, truth, (mae, _) = (np.load(saved / f"{name}.npy") for name in ("preds", "trues", "metrics"))
    assert forecast.shape == (5, 3, 1, 16, 16)
    assert mae == pytest.approx(255 * np.abs(forecast - truth).sum((2, 3, 4)).mean(), rel=1e-4)

"""The commands on a GPU: a real one if there is one, and else a pretended one, which computes no values."""

import pytest
import torch

from openstl_llmdiff.benchmarks.a100 import count
from openstl_llmdiff.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")


def test_train_and_test_keep_every_tensor_on_its_device(small_config, tmp_path, gpu, capsys):
    shared = [str(small_config), "--work-dir", str(tmp_path)]
    main(["train", *shared, "--cfg-options", "train_cfg.max_iters=2"])
    assert "on cuda:0 in bf16" in capsys.readouterr().out
    main(
        [
            "test",
            *shared,
            "--out",
            str(tmp_path / "scores.json"),
            "--cfg-options",
            "test_evaluator.0.type=VerificationMetric",
            "test_dataloader.dataset.subset=1",
        ]
    )
    assert (tmp_path / "scores.json").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a pretended GPU counts")
def test_an_update_waits_for_the_gpu_once(run_small, tmp_path, gpu):
    def waits(updates):
        options = {"train_cfg.max_iters": updates, "val_dataloader.dataset.subset": 1}
        return count(lambda: run_small(options, folder=tmp_path / str(updates))).host_waits.total()

    assert waits(3) - waits(2) == 1

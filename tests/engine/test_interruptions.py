"""Real processes, real signals and real failed writes."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
import torch

import openstl_llmdiff as ol

EVERY_UPDATE = "--cfg-options", "checkpoint_minutes=0"
WORKERS = "--cfg-options", "train_dataloader.num_workers=1", "val_dataloader.num_workers=1"


def updates(stage, *numbers):
    return [(f"Stage {stage}", number) for number in numbers]


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(
    launch, tiny_config, trained, tmp_path, assert_same_weights
):
    launch = partial(launch, config=tiny_config)
    lives = [
        (("Stage 1", "after_train_iter", 1), updates(1, 1, 2)),
        (("Stage 1", "after_val_iter", 3), updates(1, 2, 3)),
        (("Stage 1", "saving last", 5), updates(1, 4, 5)),
        (("Stage 1", "saving stage1", 6), updates(1, 5, 6)),
        (("Stage 2", "before_train", 0), []),
        (("Stage 2", "after_val_iter", 6), updates(2, 1, 2, 3, 4, 5, 6)),
        (("Stage 2", "saving model", 6), []),
    ]
    for cue, expected in lives:
        child = launch("train", "--resume", *EVERY_UPDATE, cue=cue, signals=[SIGKILL]).expect(-SIGKILL)
        assert child.noted("update") == expected
        assert len(child.noted("draw")) == 4 * len(expected)  # no earlier batch is read again
    assert launch("train", "--resume").expect(0).noted("update") == []
    assert_same_weights(tmp_path / "model.pth", trained / "model.pth")
    ours, theirs = (torch.load(folder / "last.pth")["training"] for folder in (tmp_path, trained))
    assert ours.pop("best")["score"] == theirs.pop("best")["score"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert list(tmp_path.glob(".*")) == []


def test_ctrl_c_and_sigterm_save_first_although_workers_get_them_too(
    launch, run_small, tmp_path, assert_same_weights
):
    lives = [
        ([SIGINT], ("Training", "before_train_iter", 1), [1, 2]),
        ([SIGTERM, SIGTERM], ("Training", "after_val_iter", 3), [3]),
        ([SIGTERM], ("Training", "before_train_iter", 4), [4, 5]),
    ]
    for signals, cue, expected in lives:
        child = launch("train", "--resume", *WORKERS, cue=cue, signals=signals).expect(128 + signals[0])
        assert [number for _, number in child.noted("update")] == expected
        assert "continue with --resume" in child.output
        assert "Traceback" not in child.output
    assert launch("train", "--resume").expect(0).noted("update") == [("Training", 6)]
    unet = {"model.network": {"type": "NowcastUNet", "widths": [2, 4]}}
    assert_same_weights(tmp_path / "model.pth", run_small(unet, folder=tmp_path / "unbroken"))


def test_a_kill_while_saving_leaves_the_earlier_progress(launch, tmp_path):
    launch("train", *EVERY_UPDATE, cue=("Training", "saving last", 2), signals=[SIGKILL]).expect(-SIGKILL)
    assert launch("train", "--resume").expect(0).noted("update")[0] == ("Training", 2)
    assert list(tmp_path.glob(".*")) == []


def test_a_second_ctrl_c_stops_at_once(launch, tmp_path):
    child = launch("train", cue=("Training", "before_train_iter", 0), signals=[SIGINT, SIGINT]).expect(130)
    assert child.noted("update") == list(tmp_path.glob("*.pth")) == []


def test_a_disk_that_fills_gets_one_sentence_and_spoils_nothing(launch, tmp_path):
    cue = "Training", "after_train_iter", 1
    output = launch("train", *EVERY_UPDATE, *WORKERS, cue=cue, file_limit=20_000).expect(1).output
    assert "Traceback" not in output
    assert output.splitlines()[-1].startswith(f"error: {tmp_path / 'last.pth'} could not be written ([Errno")
    assert {path.name for path in tmp_path.iterdir() if path.is_file()} - {"train.lock"} == {"last.pth"}
    assert torch.load(tmp_path / "last.pth")["training"]["iter"] == 1
    assert ol.load(tmp_path / "last.pth").forecast(torch.zeros(3, 16, 16)).shape == (1, 2, 16, 16)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
def test_sigterm_to_torchrun_saves_first(tiny_config, tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    tool = Path(__file__).parents[2] / "tools" / "train.py"
    endless = "train_cfg.max_epochs=9999", "train_cfg.val_interval=9999"
    command = [sys.executable, *launcher, tool, tiny_config, "--work-dir", tmp_path, *WORKERS, *endless]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as torchrun:
        try:
            while not (tmp_path / "last.pth").exists() and torchrun.poll() is None:
                time.sleep(0.1)
        finally:
            torchrun.terminate()
        output, _ = torchrun.communicate(timeout=120)
    assert f"stopped after update {torch.load(tmp_path / 'last.pth')['training']['iter']}," in output

"""Several real processes on loopback, with the environment that Slurm's srun gives its tasks."""

import json
import socket
from functools import partial
from signal import SIGKILL, SIGTERM

import pytest
import torch

from openstl_llmdiff.core.distributed import slurm_variables
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config

STEP = {
    "SLURM_JOB_ID": "4242",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "gpu1",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu1", "gpu1"),
        ("a,b", "a"),
        ("gpu[03-06,09],big1", "gpu03"),
        ("r[1,2]n[07-08]-ib,x[1-2]", "r1n07-ib"),
    ],
)
def test_slurm_tasks_meet_on_the_first_node(nodes, first):
    found = slurm_variables({**STEP, "SLURM_STEP_NODELIST": nodes})
    assert [found[key] for key in ("MASTER_ADDR", "RANK", "LOCAL_RANK", "WORLD_SIZE")] == [
        first,
        "5",
        "1",
        "8",
    ]


def test_other_jobs_and_steps_get_other_ports():
    changes = {}, {"SLURM_JOB_ID": "4243"}, {"SLURM_STEP_ID": "1"}, {"MASTER_PORT": "29500"}
    ports = [int(slurm_variables(STEP | change)["MASTER_PORT"]) for change in changes]
    assert len(set(ports)) == 4
    assert ports[-1] == 29500
    assert all(1024 < port < 32768 for port in ports)


def test_a_batch_scripts_own_process_and_torchrun_under_srun_are_left_alone():
    assert slurm_variables({"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_ID": "4242"}) == {}
    assert slurm_variables({**STEP, "RANK": "0"}) == {}


@pytest.fixture
def srun(launch, tmp_path):
    """Starts one process a rank. `last` is added to the last rank's job."""

    def srun(ranks, *arguments, last=None, **job):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        step = {**STEP, "SLURM_STEP_NUM_TASKS": str(ranks), "SLURM_STEP_NODELIST": "127.0.0.[1]"}
        step |= {"MASTER_PORT": str(port), "LLMDIFF_CACHE": str(tmp_path / "cache")}
        jobs = [job] * (ranks - 1) + [job | (last or {})]
        return [
            launch(*arguments, environment=step | {"SLURM_PROCID": str(rank)}, **job)
            for rank, job in enumerate(jobs)
        ]

    return srun


@pytest.mark.slow
def test_three_ranks_share_each_update_and_one_fetches_the_layer(
    srun, tiny_config, tiny_llama, tmp_path, weights
):
    srun = partial(srun, config=tiny_config)
    options = [
        *("--cfg-options", "model.stage1.network.levels.dropout=0.0", "optim_wrapper.optimizer.eps=0.01"),
        *("train_cfg.max_iters=3", "model.denoiser.llama.source=tiny/llama"),
    ]
    three = [rank.expect(0) for rank in srun(3, "train", *options, folder=tmp_path / "3", hub=tiny_llama)]
    assert sorted(len(rank.noted("download")) for rank in three) == [0, 0, 2]
    (one,) = (rank.expect(0) for rank in srun(1, "train", *options, folder=tmp_path / "1"))
    assert [len(rank.noted("draw")) for rank in three] == [12, 6, 6]
    assert sorted(draw for rank in three for draw in rank.noted("draw")) == sorted(one.noted("draw"))
    assert all(rank.noted("rate") == one.noted("rate") for rank in three)
    assert all(len(set(noise)) == 3 for noise in zip(*(rank.noted("noise") for rank in three), strict=True))
    torch.testing.assert_close(weights(tmp_path / "3/stage1.pth"), weights(tmp_path / "1/stage1.pth"))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_five_samples_score_alike_on_any_number_of_ranks(srun, tiny_config, trained, tmp_path, ranks):
    weights, out = trained / "model.pth", tmp_path / "scores.json"
    for rank in srun(ranks, "test", weights, "--ensemble", "--out", out, config=tiny_config):
        rank.expect(0)
    result = json.loads(out.read_text())
    alone = Scoring(read_config(tiny_config, {"work_dir": str(tmp_path)}), weights, None).score().summary
    assert (result["samples"], result["samples_sha256"]) == (5, alone["samples_sha256"])
    for field in "forecast", "stage1", "persistence":
        for score in "crps", "mse", "csi_m":
            assert result[field][score] == pytest.approx(alone[field][score], rel=1e-4)


def test_ranks_validate_the_batch_statistics_that_are_saved_and_one_that_dies_stops_the_others(
    srun, unet_config, tmp_path
):
    first, second = srun(2, "train", last={"cue": ("Training", "before_train_iter", 4), "signals": [SIGKILL]})
    second.expect(-SIGKILL)
    assert first.expect(1).noted("update")[-1] == ("Training", 4)

    config = read_config(unet_config, {"work_dir": str(tmp_path)})
    alone = Scoring(config, tmp_path / "last.pth", members=1, split="val").score().summary["forecast"]["mse"]
    for rank in first, second:
        assert rank.noted("validation") == [(pytest.approx(alone, rel=1e-5),)]


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_and_stops_all_and_the_run_ends_as_an_unbroken_one(
    srun, tmp_path, assert_same_weights
):
    for rank in srun(2, "train", last={"cue": ("Training", "before_train_iter", 1), "signals": [SIGTERM]}):
        assert rank.expect(143).noted("update")[-1] == ("Training", 2)
    for rank in srun(2, "train", "--resume"):
        assert rank.expect(0).noted("update")[0] == ("Training", 3)
    for rank in srun(2, "train", folder=tmp_path / "unbroken"):
        rank.expect(0)
    assert_same_weights(tmp_path / "model.pth", tmp_path / "unbroken" / "model.pth")

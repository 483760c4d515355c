import json
import multiprocessing
from datetime import timedelta

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist

from openstl_llmdiff.cli import main
from openstl_llmdiff.data.building import build_dataset
from openstl_llmdiff.engine import read_config
from openstl_llmdiff.engine.hooks.forecasts import saving_forecasts

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def run_test(tiny_config, tmp_path, monkeypatch):
    """Runs `llmdiff test` in a fresh folder, and returns its result."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        main(["test", str(tiny_config), *map(str, arguments), "--work-dir", "work", "--out", "scores.json"])
        return json.loads((tmp_path / "scores.json").read_text())

    return run


@pytest.fixture
def rival(tiny_config):
    """The ids, and persistence as (N, 1, T, H, W) codes, in another order than the dataset's."""
    samples = list(build_dataset(read_config(tiny_config), "test"))[::-1]
    members = np.stack([sample["observed"][-1].expand(1, 2, 16, 16) for sample in samples])
    return [sample["id"] for sample in samples], np.where(members == 255, 0, members)


def write(ids, members, units):
    with h5py.File("rival.h5", "w") as file:
        file["ids"], file["forecast"] = ids, members
        if units:
            file["forecast"].attrs["units"] = units


def test_saved_members_replay_with_the_same_scores(run_test, trained):
    first = run_test(trained / "model.pth", "--ensemble", 2, "--save-forecasts", "ours.h5")
    with h5py.File("ours.h5") as file:
        assert (file["forecast"].shape, file["forecast"].attrs["units"]) == ((5, 2, 2, 16, 16), "codes")
    again = run_test("--replay", "ours.h5")
    assert again["forecast"] == pytest.approx(first["forecast"])
    assert (again["members"], again["samples_sha256"]) == (2, first["samples_sha256"])


def test_a_rivals_file_in_codes_or_in_units_is_scored_by_its_ids(run_test, rival, tiny_config):
    ids, codes = rival
    write(ids, codes, "codes")
    result = run_test("--replay", "rival.h5")
    assert result["forecast"] == result["persistence"]

    # SEVIR's curve, in which the codes up to 5 are all dry.
    write(
        ids, np.where(codes > 18, np.exp((codes - 83.9) / 38.9), (codes > 5) * (codes - 2.0) / 90.66), "kg/m²"
    )
    assert run_test("--replay", "rival.h5")["forecast"]["mse"] == pytest.approx(
        result["forecast"]["mse"], rel=0.02
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids, x: (ids, x / 255, None), "set its attribute `units`"),
        (lambda ids, x: (ids, x[:, 0], "codes"), "give (5, members, 2, 16, 16)"),
        (lambda ids, x: (ids[1:], x[1:], "codes"), "has no forecast for the sample"),
        (lambda ids, x: (ids[:1] * 5, x, "codes"), "more than once"),
        (lambda ids, x: (ids, x * np.nan, "codes"), "holds NaN"),
        (lambda ids, x: (np.arange(5), x, "codes"), "with the strings `ids`"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(run_test, rival, capsys, change, message):
    write(*change(*rival))
    with pytest.raises(SystemExit):
        run_test("--replay", "rival.h5")
    error = capsys.readouterr().err
    assert message in error
    assert "rival.h5" in error


def test_saving_replaces_only_its_own_file_and_only_after_success(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(["a:0"], np.ones((1, 1, 1, 2, 2)), "codes")
    with pytest.raises(ValueError, match="is not an earlier output"), saving_forecasts(tmp_path / "rival.h5"):
        pass
    for value in 1, 2:
        with saving_forecasts(tmp_path / "ours.h5") as hook:
            hook.append("a:0", np.full((1, 1, 2, 2), value))
    with pytest.raises(KeyboardInterrupt), saving_forecasts(tmp_path / "ours.h5"):
        raise KeyboardInterrupt
    assert {path.name for path in tmp_path.iterdir()} == {"rival.h5", "ours.h5"}
    with h5py.File("ours.h5") as file:
        assert (file["forecast"][()] == 2).all()


def save_as_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", timedelta(seconds=60), world_size=3, rank=rank)
    with saving_forecasts(folder / "out" / "all.h5") as hook:
        # The second rank repeats a sample, as a padded sampler does, and the third has none.
        for sample in [[0, 2], [1, 0], []][rank]:
            hook.append(f"é{sample}:0", np.full((1, 1, 2, 2), sample))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_all_ranks_samples_end_in_one_file_once(tmp_path):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=save_as_rank, args=(rank, tmp_path), daemon=True) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["all.h5"]
    with h5py.File(tmp_path / "out" / "all.h5") as file:
        saved = list(zip(file["ids"].asstr(), file["forecast"][:, 0, 0, 0, 0], strict=True))
    assert sorted(saved) == [("é0:0", 0), ("é1:0", 1), ("é2:0", 2)]

import pickle

import numpy as np
import pytest
import torch
import xarray as xr

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data.composites import CompositeDataset
from openstl_llmdiff.motion.advection import sample_at
from openstl_llmdiff.motion.scene import ADVECTED_RAIN, ADVECTED_SEEN, SEEN_HERE, VECTORS

EVERYTHING = {
    "turn": True,
    "intensity": 0.4,
    "zoom": 0.3,
    "stretch": 0.2,
    "tempo": 0.2,
    "lost_radar": 0.5,
    "lost_frames": 0.5,
}


def write(path, frames, minutes, km):
    times = np.datetime64("2024-06-01T12:00", "ns") + np.array(minutes) * np.timedelta64(1, "m")
    y, x = (km * np.arange(side) for side in frames.shape[1:])
    coords = {"time": times, "y": ("y", -y, {"units": "km"}), "x": ("x", x, {"units": "km"})}
    rain = xr.DataArray(frames.numpy(), coords, ("time", "y", "x"), "rain_rate", {"units": "mm/h"})
    rain.to_netcdf(path)


@pytest.fixture(scope="module")
def root(tmp_path_factory, drifting_rain):
    folder = tmp_path_factory.mktemp("composites")
    write(folder / "fine.nc", drifting_rain(range(0, 90, 10), (120, 140), (1.5, 1.5)), range(0, 90, 10), 1.5)
    write(folder / "even.nc", torch.full((6, 30, 30), 7.0), range(0, 90, 15), 4)
    write(folder / "dry.nc", torch.zeros(6, 30, 30), range(0, 90, 15), 4)
    return folder


def crops(dataset):
    torch.manual_seed(0)
    samples = [dataset[index] for index in range(len(dataset))]
    return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}


def test_rain_that_only_moves_is_what_the_inputs_advect_however_it_is_augmented(root):
    batch = crops(CompositeDataset(root / "fine.nc", "train", 12, side=24, augment=EVERYTHING))
    advected = sample_at(batch["observed"], batch["target_points"])
    known = (advected[:, ADVECTED_SEEN] == 1) & batch["target"].isfinite()
    error = (advected[:, ADVECTED_RAIN] + batch["detail"] - batch["target"])[known]
    assert known.float().mean() > 0.3
    assert error.abs().mean() < 0.15 * batch["target"][known].mean()


def test_the_displacement_turns_with_the_crop(root):
    # The crops are larger than the grid, so the air flows in over the edge that the vector points away from.
    batch = crops(CompositeDataset(root / "fine.nc", "train", 10, side=56, augment={"turn": True}))
    directions = set()
    for inputs in batch["observed"][batch["timing"][:, 0] >= 30 / 120]:
        covered = inputs[SEEN_HERE] == 1
        inflow = covered & (inputs[ADVECTED_SEEN] == 0)
        downwind = (covered.nonzero().float().mean(0) - inflow.nonzero().float().mean(0)).flip(0)
        displacement = inputs[VECTORS][:2].mean((1, 2))
        assert torch.cosine_similarity(downwind, displacement, dim=0) > 0.9
        directions.add(tuple(displacement.sign().tolist()))
    assert len(directions) > 2


def test_sources_of_different_grids_and_steps_mix_by_their_weights(root):
    sources = [{"files": "fine.nc", "weight": 1, "coarsen": 2}, {"files": "even.nc", "weight": 3}]
    dataset = CompositeDataset(root, "train", 40, sources, side=8, crops=1)
    rates = dataset.scene.encoding.decode(crops(dataset)["target"])
    is_even = ((rates - 7).abs() < 0.15).flatten(1).all(1)
    assert is_even.float().mean().item() == pytest.approx(0.75, abs=0.15)


def test_validation_samples_do_not_depend_on_the_seed_the_cache_or_the_process(root):
    first = CompositeDataset(root / "fine.nc", "val", 2, side=8)
    second = pickle.loads(pickle.dumps(CompositeDataset(root / "fine.nc", "val", 2, side=8, cache_gb=1e-4)))
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0, equal_nan=True)
    assert first.fingerprint == second.fingerprint


def test_only_frames_of_the_period_are_used(root):
    dataset = CompositeDataset([root / "fine.nc"], "val", 1, start="2024-06-01T12:20", end="2024-06-01T13:00")
    assert dataset.period == ["2024-06-01T12:20:00", "2024-06-01T12:50:00"]
    assert dataset.periods == [dataset.period]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("dry.nc", {}, "next to no rain"),
        ("even.nc", {"end": "2024-06-01T12:20"}, "longer period"),
        ("even.nc", {"end": "2020-01-01T00:00"}, "longer period"),
    ],
)
def test_an_archive_with_nothing_to_learn_from_is_refused(root, name, options, cause):
    with pytest.raises(DataError, match=cause):
        CompositeDataset(root / name, "train", 1, **options)

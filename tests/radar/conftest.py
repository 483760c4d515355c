import numpy as np
import pytest
import xarray as xr

from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method
from openstl_llmdiff.cli import main
from openstl_llmdiff.engine import read_config


@pytest.fixture
def make_rain():
    """Makes rain rates in steps of 0.01 mm/h, with north up, some dry pixels and an uncovered corner."""

    def make(frames=3, minutes=10, km=2, shape=(16, 16)):
        rates = np.random.default_rng(0).gamma(0.7, 4, (frames, *shape)).round(2).clip(max=60)
        rates[rates < 0.3] = 0
        rates[:, :2, :4] = np.nan
        coords = {
            "time": np.datetime64("2020-07-01T12:00", "ns")
            + np.arange(frames) * np.timedelta64(minutes, "m"),
            "y": ("y", 500.0 - km * (np.arange(shape[0]) + 0.5), {"units": "km"}),
            "x": ("x", km * (np.arange(shape[1]) + 0.5), {"units": "km"}),
        }
        return xr.DataArray(rates, coords, ("time", "y", "x"), name="rain", attrs={"units": "mm/h"})

    return make


@pytest.fixture
def rain(make_rain):
    return make_rain()


@pytest.fixture(scope="session")
def checkpoint(tiny_config, tmp_path_factory):
    """An untrained LLMDiff for rain rate: 3 frames in and 2 out, 10 minutes apart, 16 x 16 pixels of 2 km."""
    scale = {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2}
    config = read_config(tiny_config, {"model.scale": scale, "model.sampling.steps": 2})
    model = build_method(config["model"])
    path = tmp_path_factory.mktemp("checkpoint") / "model.pth"
    write_checkpoint(path, model, config, model.state_dict())
    return path


@pytest.fixture
def llmdiff():
    return lambda *arguments: main([str(argument) for argument in arguments])


@pytest.fixture
def refusal(llmdiff, capsys):
    """Runs a command that must fail with one line, and returns that."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            llmdiff(*arguments)
        (line,) = capsys.readouterr().err.splitlines()
        assert stop.value.code == 1
        return line

    return run

"""The demo: both models on synthetic storms, with nothing to prepare."""

from pathlib import Path

import torch

from openstl_llmdiff.core.encoding import VIL_CURVE
from openstl_llmdiff.data import write_storms
from openstl_llmdiff.data.storms import simulate_storms
from openstl_llmdiff.engine.config import read_config, shipped_configs
from openstl_llmdiff.engine.testing import Test
from openstl_llmdiff.engine.training import train
from openstl_llmdiff.inference import load
from openstl_llmdiff.products.writing import write_forecast
from openstl_llmdiff.radar.arrays import from_array
from openstl_llmdiff.radar.observation import observe
from openstl_llmdiff.reporting import format_result

TRAINING_EVENTS = {"train": 2048, "val": 16, "test": 32}
# The storms of the map: half an hour of a small country's composite, moving at 12 to 36 km/h.
MAP_FRAMES, MAP_MINUTES = 7, 5
MAP_PIXELS, MAP_PIXEL_KM = (256, 320), 1


def run_demo(folder: Path) -> None:
    """Train and score a small LLMDiff, forecast with the shipped model, and say where the results are.

    Args:
        folder: For the storms, the checkpoints and the results. A second run skips the training.
    """
    train_and_score(folder)
    map_file = forecast_with_shipped_model(folder)
    print("\nThe storms are synthetic, so these scores say nothing about real radar.")
    print(f"LLMDiff's forecast is drawn in {folder / 'forecast.png'}.")
    print(f"For two hours by the shipped model, open the map {map_file}")


def train_and_score(folder: Path) -> None:
    """Train both stages, print the test scores, and write `scores.json` and `forecast.png`."""
    config_file = shipped_configs() / "demo" / "llmdiff.py"
    config = read_config(config_file, {"work_dir": str(folder)}, root=str(folder.resolve() / "data"))
    shape = config["model"]["shape"]
    print(f"Generating {sum(TRAINING_EVENTS.values())} synthetic storms in {folder / 'data'}.", flush=True)
    write_storms(
        folder / "data",
        TRAINING_EVENTS,
        frames=shape["observed"] + shape["predicted"],
        size=(shape["height"], shape["width"]),
        minutes=config["model"]["scale"]["minutes"],
    )
    test = Test(config, train(config, resume=True, allow_cpu=True), members=None)
    result = test.score()
    print(format_result(result.summary))
    result.write(folder / "scores.json")
    test.draw(folder / "forecast.png", index=0, note="Synthetic storm, not real radar: ")


def forecast_with_shipped_model(folder: Path) -> Path:
    """Forecast a wide field of storms with `rain` into `forecast.nc`, and return the path of its map."""
    (codes,) = simulate_storms(1, MAP_FRAMES, MAP_PIXELS, torch.Generator().manual_seed(0))
    rates = VIL_CURVE.decode(codes.float().numpy())
    radar = from_array(rates, "mm/h", MAP_MINUTES, MAP_PIXEL_KM)
    model = load("rain")
    forecast = model.stream(observe(radar, model.needs))
    map_file = folder / "map.html"
    write_forecast(forecast, folder / "forecast.nc", map=map_file, accumulate=[60])
    return map_file

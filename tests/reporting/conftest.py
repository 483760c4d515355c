import pytest
from mmengine.registry import DATASETS, MODELS

from openstl_llmdiff.reporting import plots

from .lagged import CONFIG, Lagged, Noise, llmdiff


@pytest.fixture
def no_drawing(monkeypatch):
    """Figures take most of a report's time."""
    for name in "frames", "rain_frames", "by_lead", "reliability", "ranks", "spectra":
        monkeypatch.setattr(plots, f"draw_{name}", lambda path, *_: path.write_text("a figure"))


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """A folder of test results, by name."""
    folder = tmp_path_factory.mktemp("results")
    (folder / "lagged.py").write_text(CONFIG)
    options = {
        "two": "--ensemble 8",
        "one": "--ensemble 8 --sample 3 --thresholds 10 --cfg-options model.lags=1",
        "light": "--ensemble 8 --thresholds 2.5",
        "flowcast": "--protocol flowcast",
        "val": "--split val",
        "weaker": "--cfg-options test_dataloader.dataset.gain=0.5",
        "dry": "--cfg-options test_dataloader.dataset.gain=0 test_dataloader.dataset.subset=1",
        "cheap": "--cfg-options test_evaluator.0.type=CSIMetric",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODELS.module_dict, "Lagged", Lagged)
        patch.setitem(DATASETS.module_dict, "Noise", Noise)
        for name, more in options.items():
            out = folder / f"{name}.json"
            llmdiff("test", folder / "lagged.py", "--work-dir", folder, "--out", out, *more.split())
    return folder

import pytest

from openstl_llmdiff.reporting import plots


@pytest.fixture
def no_drawing(monkeypatch):
    """Figures take most of a report's time."""
    for name in "frames", "rain_frames", "by_lead", "reliability", "ranks", "spectra":
        monkeypatch.setattr(plots, f"draw_{name}", lambda path, *_: path.write_text("a figure"))

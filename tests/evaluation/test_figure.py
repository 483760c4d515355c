import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.data import Scale
from openstl_llmdiff.evaluation import draw_forecast

RAIN = Scale("rain_rate", 10, 2)
DRY = np.zeros((1, 8, 8), np.uint8)
TOP_COLOUR, MISSING_COLOUR = (231, 0, 255), (200, 215, 235)


def commonest_colours(path):
    """The colours that fill at least half a panel."""
    pixels = (imread(path)[::4, ::4, :3] * 255).round().astype(int).reshape(-1, 3)
    colours, counts = np.unique(pixels, axis=0, return_counts=True)
    return set(map(tuple, colours[counts > 900].tolist())) - {(255, 255, 255)}


def test_codes_on_and_below_a_level_get_the_usual_colours(tmp_path):
    frames = np.array([15.9, 16, 133, 218.9]).reshape(4, 1, 1)
    path = tmp_path / "new" / "a.png"
    draw_forecast(path, frames[:2], {"Member 1": frames[2:]}, RAIN, "")
    assert commonest_colours(path) == {(77, 77, 77), (40, 190, 40), (237, 172, 0), (160, 0, 0)}


@pytest.mark.parametrize(
    ("observed", "rows", "colour"),
    [
        (DRY + 255, {"Truth": DRY}, MISSING_COLOUR),
        (DRY, {"Truth": DRY + 255}, MISSING_COLOUR),
        (DRY, {"Member 1": DRY + 255}, TOP_COLOUR),
    ],
)
def test_255_is_missing_in_observations_and_rain_in_forecasts(tmp_path, observed, rows, colour):
    draw_forecast(tmp_path / "a.png", observed, rows, RAIN, "")
    assert commonest_colours(tmp_path / "a.png") == {(77, 77, 77), colour}


def test_times_units_and_a_long_plain_title_fit_in_the_picture(tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    title = r"$\nonsense_$ " + 12 * "synthetic storms "
    draw_forecast(tmp_path / "a.png", DRY.repeat(2, 0), {"$x_$": DRY.repeat(3, 0)}, RAIN, title)
    (figure,) = figures
    texts = {text.get_text() for text in figure.findobj(Text)}
    assert texts >= {"-10 min", "0 min", "+10 min", "+30 min", "$x_$", "Rain rate (mm/h)", "0.15", "32"}
    assert figure.get_suptitle().split() == title.split()
    assert all(figure.bbox_inches.contains(*corner) for corner in figure.get_tightbbox().corners())
    assert figure.canvas.manager is None  # pyplot would have given it one


@pytest.mark.parametrize("row", [DRY[0], DRY[:, :4], DRY[:0], DRY * np.nan])
def test_a_bad_row_is_refused_by_name(tmp_path, row):
    with pytest.raises(DataError, match="'Stage 1'"):
        draw_forecast(tmp_path / "a.png", DRY, {"Stage 1": row}, RAIN, "")


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(DataError, match="cannot be written"):
        draw_forecast(tmp_path, DRY, {}, RAIN, "")


def test_a_figure_replaces_an_earlier_one_but_not_a_users_picture(tmp_path):
    ours, theirs = tmp_path / "ours.png", tmp_path / "theirs.png"
    for codes in DRY, DRY + 16:
        draw_forecast(ours, codes, {}, RAIN, "")
    assert commonest_colours(ours) == {(40, 190, 40)}
    Figure(figsize=(1, 1)).savefig(theirs)
    before = theirs.read_bytes()
    with pytest.raises(ConfigError, match=r"theirs\.png exists"):
        draw_forecast(theirs, DRY, {}, RAIN, "")
    assert theirs.read_bytes() == before

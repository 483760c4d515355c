"""A forecast as a picture: frames side by side, one row for each source."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.files import refuse_foreign, writing
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.products.colours import BOTTOM, MIN_WIDTH, colour_scale, draw_key, figure_box
from openstl_llmdiff.radar.signature import SIGNATURE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# In inches: a frame's longer side, the gap between frames, the times above a row, and the margins.
_PANEL, _GAP, _TIME_LABEL, _LEFT, _TOP, _TITLE_MARGIN = 1.6, 0.06, 0.3, 0.45, 0.35, 0.15
# In inches: the width of a letter in the title and in a row's label, and the height of a line.
_TITLE_LETTER, _LABEL_LETTER, _LINE = 0.1, 0.085, 0.2
_LEAST_LABEL_LETTERS = 8
_ROWS_WITH_TIMES = 2  # the observed frames, and the first row of lead times
_OBSERVATIONS = ("Observed", "Truth")


def draw_forecast(
    path: str | Path, observed: np.ndarray, rows: dict[str, np.ndarray], scale: Scale, title: str
) -> None:
    """Write a PNG of the observed frames and, below them, a row of lead times for each forecast.

    Code 255 is drawn as missing in the observed frames and in the row "Truth", and as rain elsewhere.

    Args:
        path: The file. It replaces only an earlier figure of ours.
        observed: (T, H, W) codes.
        rows: For each label, (T', H, W) codes.
        scale: What the codes stand for.
        title: Plain text.

    Raises:
        InputError: A row has another grid or is not finite, or the file cannot be written.
    """
    from matplotlib.figure import Figure

    grid = np.shape(observed)[1:]
    named_rows = [("Observed", observed), *rows.items()]
    frame_rows = [_checked_frames(label, frames, grid) for label, frames in named_rows]

    panel_height, panel_width = _PANEL * np.divide(grid, max(grid))
    label_letters = max(_LEAST_LABEL_LETTERS, int(panel_height / _LABEL_LETTER))
    labels = [_wrap(label, label_letters) for label, _ in named_rows]
    left_margin = _LEFT + _LINE * max(label.count("\n") for label in labels)
    columns = max(map(len, frame_rows))
    width = max(MIN_WIDTH, left_margin + columns * (panel_width + _GAP) + 2 * _GAP)
    title = _wrap(title, int(width / _TITLE_LETTER))
    top_margin = _TOP + _LINE * title.count("\n")
    row_heights = np.full(len(frame_rows), panel_height + _GAP)
    row_heights[:_ROWS_WITH_TIMES] += _TIME_LABEL
    height = top_margin + row_heights.sum() + BOTTOM
    row_bottoms = height - top_margin - row_heights.cumsum()

    figure = Figure(figsize=(width, height), dpi=110)
    figure.suptitle(title, y=1 - _TITLE_MARGIN / height, fontsize=12, parse_math=False, usetex=False)
    colours = colour_scale()
    for row, frames in enumerate(frame_rows):
        first_step = 1 - len(frames) if row == 0 else 1
        for column, frame in enumerate(frames):
            left = left_margin + column * (panel_width + _GAP)
            box = figure_box(figure, left, row_bottoms[row], panel_width, panel_height)
            axes = figure.add_axes(box, xticks=[], yticks=[])
            axes.imshow(colours.to_rgba(frame, bytes=True), interpolation="nearest")
            if row < _ROWS_WITH_TIMES:
                minutes = (first_step + column) * scale.minutes
                axes.set_title(f"{minutes:+g} min" if minutes else "0 min", fontsize=10, pad=4)
            if column == 0:
                axes.set_ylabel(labels[row], fontsize=11, parse_math=False, usetex=False)
    draw_key(figure, colours, scale, any(map(np.ma.is_masked, frame_rows)))
    save_figure(figure, Path(path))


def check_figure_path(path: Path | None) -> None:
    """Raise a ConfigError if a figure at `path` would replace a file that is no earlier figure of ours."""
    if path is not None and path.is_file():
        refuse_foreign(path, _is_our_figure)


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure as a PNG.

    Raises:
        InputError: Somebody else's file is at `path`, or it cannot be written.
    """
    check_figure_path(path)
    with writing(path) as draft:
        figure.savefig(draft, format="png", metadata={"Software": SIGNATURE})


def _is_our_figure(path: Path) -> bool:
    from PIL import Image

    with Image.open(path) as image:
        return image.info.get("Software") == SIGNATURE


def _wrap(text: str, letters: int) -> str:
    return "\n".join(textwrap.fill(line, letters) for line in text.splitlines())


def _checked_frames(label: str, values: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    frames = np.asarray(values)
    if frames.ndim != 3 or frames.shape[1:] != grid or not frames.size:
        raise DataError(
            f"The row {label!r} has shape {frames.shape}; give (frames, height, width), on the observed grid."
        )
    if not np.isfinite(frames).all():
        raise DataError(f"The row {label!r} holds NaN or infinite values; give codes on 0..255.")
    return np.ma.masked_equal(frames, MISSING) if label in _OBSERVATIONS else frames

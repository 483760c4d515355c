"""A forecast as a picture: frames side by side, one row for each source."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.products.colours import BOTTOM, MIN_WIDTH, colour_scale, draw_key, figure_box

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Lengths in inches.
PANEL, GAP, TIME_LABEL, LEFT, TOP = 1.6, 0.06, 0.3, 0.45, 0.35
TITLE_LETTER, TITLE_LINE, LABEL_LETTER = 0.1, 0.2, 0.085


def draw_forecast(
    path: str | Path, observed: np.ndarray, rows: dict[str, np.ndarray], scale: Scale, title: str
) -> None:
    """Write a PNG of the observed (T, H, W) codes and, below them, each labelled row of (T', H, W) codes.

    Code 255 is drawn as missing in the observed frames and in the row "Truth", and as rain elsewhere.
    """
    from matplotlib.figure import Figure

    grid = np.shape(observed)[1:]
    lines = [(label, _frames(label, x, grid)) for label, x in [("Observed", observed), *rows.items()]]
    colours = colour_scale()

    panel_height, panel_width = PANEL * np.divide(grid, max(grid))
    columns = max(len(frames) for _, frames in lines)
    labels = [_wrap(label, max(8, int(panel_height / LABEL_LETTER))) for label, _ in lines]
    margin = LEFT + max(label.count("\n") for label in labels) * TITLE_LINE
    width = max(MIN_WIDTH, margin + columns * (panel_width + GAP) + 2 * GAP)
    title = _wrap(title, int(width / TITLE_LETTER))
    top = TOP + title.count("\n") * TITLE_LINE
    height = top + min(2, len(lines)) * TIME_LABEL + len(lines) * (panel_height + GAP) + BOTTOM
    figure = Figure(figsize=(width, height), dpi=110)
    figure.suptitle(title, y=1 - 0.15 / height, fontsize=12, parse_math=False, usetex=False)

    bottom = height - top
    for line, (_, frames) in enumerate(lines):
        first_step = 1 if line else 1 - len(frames)
        has_times = line < 2
        bottom -= panel_height + GAP + has_times * TIME_LABEL
        for column, frame in enumerate(frames):
            left = margin + column * (panel_width + GAP)
            axes = figure.add_axes(
                figure_box(figure, left, bottom, panel_width, panel_height), xticks=[], yticks=[]
            )
            axes.imshow(colours.to_rgba(frame, bytes=True), interpolation="nearest")
            if has_times:
                minutes = (first_step + column) * scale.minutes
                axes.set_title(f"{minutes:+g} min" if minutes else "0 min", fontsize=10, pad=4)
            if column == 0:
                axes.set_ylabel(labels[line], fontsize=11, parse_math=False, usetex=False)
    draw_key(figure, colours, scale, any(np.ma.is_masked(frames) for _, frames in lines))
    save_figure(figure, Path(path))


def save_figure(figure: Figure, path: Path) -> None:
    try:
        with replacing(path) as draft:
            figure.savefig(draft, format="png")
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error.strerror}); choose another place.") from error


def _wrap(text: str, letters: int) -> str:
    return "\n".join(textwrap.fill(line, letters) for line in text.splitlines())


def _frames(label: str, values: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    frames = np.asarray(values)
    if frames.ndim != 3 or frames.shape[1:] != grid or not frames.size:
        raise DataError(
            f"The row {label!r} has shape {frames.shape}; give (frames, height, width), on the observed grid."
        )
    if not np.isfinite(frames).all():
        raise DataError(f"The row {label!r} holds NaN or infinite values; give codes on 0..255.")
    return np.ma.masked_equal(frames, MISSING) if label in ("Observed", "Truth") else frames

"""A forecast as a GIF: the observed frames, and then one member beside the ensemble mean."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.products.colours import BOTTOM, MIN_WIDTH, colour_scale, draw_key
from openstl_llmdiff.radar.signature import SIGNATURE

PANEL, TOP, GAP = 4.6, 0.7, 0.1  # inches
FRAME_MS = 500


def animate_forecast(
    path: Path,
    observed: np.ndarray,
    panels: Mapping[str, np.ndarray],
    scale: Scale,
    issued: np.datetime64 | None,
    aspect: float = 1,
) -> None:
    """Write the observed (T, H, W) codes, and then each named panel's (T', H, W). NaN is drawn as missing.

    `aspect` is a pixel's height over its width.
    """
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL import Image

    sides = np.array([observed.shape[1] * aspect, observed.shape[2]])
    height, width = PANEL * sides / sides.max()
    size = max(MIN_WIDTH + 0.5, len(panels) * (width + GAP) + GAP), TOP + height + BOTTOM
    figure = Figure(figsize=size, dpi=100)
    canvas, colours = FigureCanvasAgg(figure), colour_scale()
    layout = {"left": GAP / size[0], "right": 1 - GAP / size[0], "bottom": BOTTOM / size[1], "wspace": 0.02}
    grid = figure.add_gridspec(1, len(panels), top=1 - TOP / size[1], **layout)
    axes = [figure.add_subplot(grid[column], xticks=[], yticks=[]) for column in range(len(panels))]
    blank = np.zeros((*observed.shape[1:], 4))
    images = [panel.imshow(blank, aspect=aspect, interpolation="nearest") for panel in axes]
    draw_key(figure, colours, scale, bool(np.isnan(observed).any()))

    pictures = []
    for step in range(1 - len(observed), 1 + len(next(iter(panels.values())))):
        for panel, image, (name, frames) in zip(axes, images, panels.items(), strict=True):
            codes = (frames if step > 0 else observed)[step - 1]
            image.set_data(colours.to_rgba(np.ma.masked_invalid(codes), bytes=True))
            panel.set_title(name if step > 0 else "Observed", fontsize=11)
        figure.suptitle(_title(step * scale.minutes, issued), y=1 - 0.1 / size[1], fontsize=12)
        canvas.draw()
        pictures.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    with replacing(path) as draft:
        pictures[0].save(
            draft,
            "GIF",
            save_all=True,
            append_images=pictures[1:],
            duration=FRAME_MS,
            loop=0,
            comment=SIGNATURE,
        )


def _title(minutes: float, issued: np.datetime64 | None) -> str:
    lead = f"{minutes:+g} min" if minutes else "0 min"
    if issued is None:
        return lead
    return f"{(issued + np.timedelta64(round(minutes * 60), 's')).item():%Y-%m-%d %H:%M} UTC ({lead})"

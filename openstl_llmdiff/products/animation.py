"""A forecast as a GIF: the observed frames, and then one member beside the ensemble mean."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from openstl_llmdiff.core.files import claim_output
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.version import __version__
from openstl_llmdiff.products.colours import BOTTOM, MIN_WIDTH, colour_scale, draw_key
from openstl_llmdiff.products.drafts import Drafts
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.request import Quantity
from openstl_llmdiff.products.stream import Receiver, Snapshot
from openstl_llmdiff.products.times import valid_time
from openstl_llmdiff.radar.signature import SIGNATURE, is_forecast

PANEL, TOP, GAP = 4.6, 0.7, 0.1  # inches
CAPTION_TOP, CAPTION_LINE, CAPTION_LETTER = 0.34, 0.12, 0.06  # inches
DPI = 100
FRAME_MS = 500


@contextmanager
def gif_writer(path: Path, drafts: Drafts, forecast: Forecast, quantity: Quantity) -> Iterator[Receiver]:
    """Yield what keeps a small copy of each snapshot of `quantity`, and write the animation at the end."""
    claim_output(path, ".gif", is_forecast)
    scale = Scale(quantity.name, forecast.lead_minutes[0], forecast.grid.pixel_km)
    stride = max(1, int(max(forecast.grid.shape) / (PANEL * DPI)))

    def codes(values: np.ndarray) -> np.ndarray:
        return scale.from_physical(values[::stride, ::stride]).astype(np.float32)

    count = forecast.member_count
    titles = ["Forecast"] if count == 1 else ["Member 1", f"Mean of {count} members"]
    frames = {
        -age: [("Observed", codes(quantity.from_linear(frame)))] * len(titles)
        for age, frame in zip(forecast.observed_ages, forecast.observed, strict=True)
    }

    def receive(snapshot: Snapshot) -> None:
        if snapshot.quantity is quantity:
            fields = snapshot.members.values[0], snapshot.products[f"{quantity.name}_mean"].values
            frames[snapshot.lead_minutes] = list(zip(titles, map(codes, fields), strict=False))

    yield receive
    _animate(drafts.writing(path), frames, scale, forecast)


def _animate(
    output: AbstractContextManager[Path],
    frames: Mapping[float, Sequence[tuple[str, np.ndarray]]],
    scale: Scale,
    forecast: Forecast,
) -> None:
    """Write a picture for each lead time in `frames`, which holds each panel's title and codes (H, W)."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL import Image

    first = next(iter(frames.values()))
    shape = first[0][1].shape
    aspect = forecast.grid.sides[0] / forecast.grid.sides[1]
    sides = np.array([shape[0] * aspect, shape[1]])
    height, width = PANEL * sides / sides.max()
    figure_width = max(MIN_WIDTH + 0.5, len(first) * (width + GAP) + GAP)
    caption = textwrap.wrap(_caption(forecast), int(figure_width / CAPTION_LETTER))
    top = TOP + len(caption) * CAPTION_LINE
    size = figure_width, top + height + BOTTOM
    figure = Figure(figsize=size, dpi=DPI)
    canvas, colours = FigureCanvasAgg(figure), colour_scale()
    layout = {"left": GAP / size[0], "right": 1 - GAP / size[0], "bottom": BOTTOM / size[1], "wspace": 0.02}
    grid = figure.add_gridspec(1, len(first), top=1 - top / size[1], **layout)
    axes = [figure.add_subplot(grid[column], xticks=[], yticks=[]) for column in range(len(first))]
    images = [panel.imshow(np.zeros((*shape, 4)), aspect=aspect, interpolation="nearest") for panel in axes]
    has_missing = any(np.isnan(panels[0][1]).any() for panels in frames.values())
    caption_style = {"fontsize": 7, "ha": "center", "va": "top", "color": "dimgrey", "parse_math": False}
    figure.text(0.5, 1 - CAPTION_TOP / size[1], "\n".join(caption), caption_style)
    draw_key(figure, colours, scale, has_missing)

    pictures = []
    for minutes, panels in frames.items():
        for panel, image, (title, codes) in zip(axes, images, panels, strict=True):
            image.set_data(colours.to_rgba(np.ma.masked_invalid(codes), bytes=True))
            panel.set_title(title, fontsize=11)
        figure.suptitle(_title(minutes, forecast.issue_time), y=1 - 0.1 / size[1], fontsize=12)
        canvas.draw()
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        pictures.append(picture.convert("P", palette=Image.Palette.ADAPTIVE))
    with output as draft:
        pictures[0].save(
            draft,
            "GIF",
            save_all=True,
            append_images=pictures[1:],
            duration=FRAME_MS,
            loop=0,
            comment=SIGNATURE,
        )


def _caption(forecast: Forecast) -> str:
    made_by = forecast.provenance
    frames = " to ".join(dict.fromkeys((made_by.frames[0], made_by.frames[-1])))
    model = f"model {made_by.model} ({made_by.model_hash[:12]}), seed {made_by.seed}"
    return " ".join([f"{SIGNATURE} {__version__}, {model}, from {frames}.", *made_by.warnings])


def _title(minutes: float, issue_time: np.datetime64 | None) -> str:
    lead = f"{minutes:+g} min" if minutes else "0 min"
    if issue_time is None:
        return lead
    return f"{valid_time(issue_time, minutes).item():%Y-%m-%d %H:%M} UTC ({lead})"

"""The colours of radar pictures, and their key."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.units import QUANTITIES

if TYPE_CHECKING:
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

LEVELS = (0, 16, 31, 59, 74, 100, 133, 160, 181, 219, 255)
COLOURS = (
    (77, 77, 77),
    (40, 190, 40),
    (25, 150, 25),
    (10, 105, 10),
    (10, 75, 10),
    (245, 245, 0),
    (237, 172, 0),
    (240, 110, 0),
    (160, 0, 0),
    (231, 0, 255),
)
MISSING_COLOUR = "#c8d7eb"

RAIN_LEVELS = (0.1, 0.5, 1, 2, 5, 10, 20, 30, 50, 100)
RAIN_COLOURS = (
    *("#c5e3f6", "#8fc4ea", "#579fdb", "#2b72be", "#1b448f"),
    *("#ffe14d", "#f9a825", "#e2600e", "#ad1a1a", "#5a0b33"),
)
"""Each from its level in mm/h or mm: blues, and from 10 on warm colours, both from light to dark.

Lightness and blue against yellow are what people with the common kinds of colour blindness still see.
"""

PROBABILITY_LEVELS = (1, 10, 20, 40, 60, 80, 95)
PROBABILITY_COLOURS = ("#f3dcef", "#e3b7e0", "#cf8dd0", "#b060bd", "#8a39a3", "#5e1c7e", "#30094d")
"""Each from its level in percent: one hue that rain does not have, from light to dark."""

# In inches: the room under a figure's panels and the width that the key needs, and its bar.
BOTTOM, MIN_WIDTH = 1.0, 7.0
BAR_WIDTH, BAR_HEIGHT = 5.2, 0.16


def colour_scale() -> ScalarMappable:
    """SEVIR's usual colours for codes."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import BoundaryNorm, ListedColormap

    palette = ListedColormap(np.divide(COLOURS, 255)).with_extremes(bad=MISSING_COLOUR)
    return ScalarMappable(BoundaryNorm(LEVELS, len(COLOURS)), palette)


def draw_key(figure: Figure, colours: ScalarMappable, scale: Scale, has_missing: bool) -> None:
    """Draw the colour bar in the units of `scale` under a figure's panels, with a swatch for missing."""
    left, bottom = (figure.get_figwidth() - BAR_WIDTH) / 2, BOTTOM - 0.35
    axes = figure.add_axes(figure_box(figure, left, bottom, BAR_WIDTH, BAR_HEIGHT))
    bar = figure.colorbar(colours, cax=axes, orientation="horizontal")
    bar.set_ticks(LEVELS, labels=[f"{value:.2g}" for value in scale.to_physical(LEVELS)], fontsize=9)
    bar.set_label(f"{QUANTITIES[scale.quantity].title} ({scale.units})")
    if has_missing:
        box = figure_box(figure, left + BAR_WIDTH + 0.3, bottom, 0.3, BAR_HEIGHT)
        swatch = figure.add_axes(box, facecolor=colours.cmap.get_bad(), yticks=[])
        swatch.set_xticks([0.5], ["missing"], fontsize=9)


def figure_box(
    figure: Figure, left: float, bottom: float, width: float, height: float
) -> tuple[float, float, float, float]:
    """A rectangle in inches -> fractions of the figure."""
    across, up = figure.get_size_inches()
    return left / across, bottom / up, width / across, height / up

"""The map's HTML file, with its data, style and script inside."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import xarray as xr

from openstl_llmdiff.core.files import claim_output
from openstl_llmdiff.core.units import QUANTITIES
from openstl_llmdiff.products.drafts import Drafts
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.geography import Locator, is_located
from openstl_llmdiff.products.map.coasts import coasts, svg_path
from openstl_llmdiff.products.map.layers import PALETTES, Layer, fit
from openstl_llmdiff.products.request import Quantity
from openstl_llmdiff.products.series import Series
from openstl_llmdiff.products.stream import Receiver, Snapshot
from openstl_llmdiff.products.times import time_text
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.signature import SIGNATURE

SCRIPTS = ("frames.js", "view.js", "chart.js", "main.js")
"""They are joined in this order."""

MESH_NODES = 49
"""Along each side of the grid. Between them, positions are interpolated to within a tenth of a pixel."""

SURROUNDINGS_KM = 1000
"""How far around the grid coasts are drawn at most, to fill a screen of another shape."""

_MARK = f'<meta name="generator" content="{SIGNATURE}">'


@contextmanager
def map_writer(
    path: Path, drafts: Drafts, forecast: Forecast, quantities: Sequence[Quantity], series: Series | None
) -> Iterator[Receiver]:
    """Yield what adds each snapshot to the map's layers, and write the page at the end.

    Args:
        path: The .html file.
        drafts: Where it waits for the forecast's other files.
        forecast: It is not read here.
        quantities: As `Request.quantities` gives them.
        series: The user's places, which somebody else gives the snapshots to.
    """
    claim_output(path, ".html", _is_map)
    shape, first = forecast.grid.shape, quantities[0]
    about = _about(first, "Observed") | {"role": "observed", "detailed": True}
    observed = Layer(about, _palette(first), shape, len(forecast.observed))
    for age, frame in zip(forecast.observed_ages, forecast.observed, strict=True):
        observed.add(0 - age, first.from_linear(frame))
    layers = {("", "observed"): observed}

    def receive(snapshot: Snapshot) -> None:
        quantity = snapshot.quantity
        for about, palette, values in _fields(snapshot):
            key = quantity.name, about["label"]
            if key not in layers:
                layers[key] = Layer(about, palette, shape, len(quantity.lead_minutes))
            layers[key].add(snapshot.lead_minutes, values)
        fit(list(layers.values()))

    yield receive
    tall, wide = forecast.grid.sides
    data = {
        "issued": None if forecast.issue_time is None else time_text(forecast.issue_time, 0),
        "members": forecast.member_count,
        "madeBy": forecast.provenance.attributes(),
        "warnings": forecast.provenance.warnings,
        "grid": {
            "height": shape[0],
            "width": shape[1],
            "tall": tall,
            "wide": wide,
            "covered": _covered_box(forecast),
        },
        "palettes": {name: asdict(palette) for name, palette in PALETTES.items()},
        "layers": [layer.description() for layer in layers.values()],
        "geography": _geography(forecast.grid) if is_located(forecast.grid) else None,
        "places": [] if series is None else _places(series),
    }
    with drafts.writing(path) as draft:
        draft.write_text(_page(data), encoding="utf-8", newline="\n")


def _is_map(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.read(1024)


def _palette(quantity: Quantity) -> str:
    return "reflectivity" if quantity.name == "reflectivity" else "rain"


def _about(quantity: Quantity, label: str) -> dict[str, Any]:
    kind = QUANTITIES[quantity.units.quantity]
    group = kind.title if quantity.period is None else f"Rain in {quantity.period:g} min"
    return {
        "variable": quantity.name,
        "group": group,
        "period": quantity.period,
        "label": label,
        "units": kind.units,
    }


def _fields(snapshot: Snapshot) -> Iterator[tuple[dict[str, Any], str, np.ndarray]]:
    """What the script is told of each layer that a snapshot adds to, its palette, and the frame (H, W)."""
    quantity = snapshot.quantity
    for name, product in snapshot.products.items():
        frames = product if product.ndim == 3 else [product]
        is_share = product.attrs["units"] == "1"
        for frame in frames:
            about = _about(quantity, _label(name, frame, quantity)) | ({"units": "%"} if is_share else {})
            yield about, "probability" if is_share else _palette(quantity), frame.values
    member = _about(quantity, "One member") | {"detailed": quantity.period is None}
    yield member, _palette(quantity), snapshot.members.values[0]
    yield _about(quantity, "Unseen") | {"role": "unseen"}, "flag", snapshot.unseen.astype(np.float32)


def _label(name: str, frame: xr.DataArray, quantity: Quantity) -> str:
    kind = name.removeprefix(f"{quantity.name}_").replace("_", " ")
    levels = [float(level) for level in frame.coords.values()]
    if kind.endswith("probability"):
        return f"Chance of {levels[0]:g} {QUANTITIES[quantity.units.quantity].units} or more"
    if kind == "quantile":
        return f"{100 * levels[0]:g}% quantile"
    return " ".join([f"Ensemble {kind}", *(f"{level:g}" for level in levels)])


def _covered_box(forecast: Forecast) -> list[int]:
    """The left, top, right and bottom edges of the pixels that have a forecast."""
    rows, columns = np.nonzero(~forecast.no_coverage | forecast.no_coverage.all())
    return [int(edge) for edge in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


def _geography(grid: Grid) -> dict[str, Any]:
    """The coasts, and the degrees at evenly spaced nodes from corner to corner of the grid."""
    locator = Locator(grid)
    lon, lat = locator.mesh(MESH_NODES)
    margin = min(max(grid.shape), SURROUNDINGS_KM / grid.pixel_km)
    return {"lon": _numbers(lon, 4), "lat": _numbers(lat, 4), "margin": margin, **coasts(locator, margin)}


def _places(series: Series) -> list[dict[str, Any]]:
    """Each place's position and outline in pixels, and its series of each variable."""
    table = series.table()
    count = len(series.footprints.names)
    columns = {}
    for variable, rows in table.groupby("variable"):
        shown = rows[["mean", "q10", "q90", "covered", "unseen"]]
        shown = shown.join(rows.filter(like="probability_").dropna(axis=1, how="all"))
        columns[variable] = {name: _numbers(shown[name].to_numpy().reshape(count, -1), 2) for name in shown}
    places = []
    for number, (name, outline) in enumerate(
        zip(series.footprints.names, series.footprints.outlines, strict=True)
    ):
        inside = outline.point_on_surface()
        places.append(
            {
                "name": name,
                "at": None if outline.is_empty else [round(inside.x, 2), round(inside.y, 2)],
                "outline": svg_path(outline) if outline.area else None,
                "series": {
                    variable: {column: values[number] for column, values in held.items()}
                    for variable, held in columns.items()
                },
            }
        )
    return places


def _numbers(values: np.ndarray, digits: int) -> list:
    """Nested lists for JSON, which has null in place of NaN."""
    rounded = values.astype(float).round(digits)
    return np.where(np.isnan(rounded), None, rounded).tolist()  # type: ignore[call-overload]


def _page(data: dict[str, Any]) -> str:
    def asset(name: str) -> str:
        return (files(__package__) / name).read_text(encoding="utf-8")

    script = "\n".join(map(asset, SCRIPTS))
    issued = "" if data["issued"] is None else f" {data['issued'][:16].replace('T', ' ')} UTC"
    return Template(asset("page.html")).substitute(
        mark=_MARK,
        title=html.escape(f"Radar nowcast{issued}"),
        style=asset("page.css"),
        # With no "<" in it, no name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )

"""The user's places: points from a CSV file, or points and polygons from GeoJSON."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.text import one_line

Places = dict[str, shapely.Geometry]
"""Points and polygons in WGS 84 longitude and latitude, by name."""

MOST_PLACES, MOST_BYTES = 50_000, 200 * 2**20
"""More than any country has municipalities, or than their borders take."""

_HEADINGS = {"name": "name", "lon": "lon|long|lng|longitude", "lat": "lat|latitude"}
_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 50
_DEGREES = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?)\s*°?")


def read_places(path: str | Path) -> Places:
    """Read named places, in longitude and latitude.

    Args:
        path: A .csv file with the columns `name`, `lon` and `lat`, as a spreadsheet may save it. Or a
            .geojson file of points and polygons, each with the property `name`.

    Returns:
        Each place's shapely geometry by its name, in the file's order.

    Raises:
        DataError: The file cannot be read, or a place has no name of its own or no position.
    """
    path = Path(path).expanduser()
    readers = {".csv": _csv_places, ".geojson": _geojson_places, ".json": _geojson_places}
    read = readers.get(path.suffix.lower())
    if read is None:
        raise DataError(f"{path} is not a .csv or .geojson file; give the places as one of those.")
    return _checked(read(_text(path), path), path)


def as_places(places: str | Path | Mapping[Any, Any]) -> Places:
    """The places of a file, or shapely geometries by name after the checks that a file's get."""
    if isinstance(places, str | Path):
        return read_places(places)
    given = ((f"The place {name!r}", str(name), geometry) for name, geometry in places.items())
    return _checked(given, "The mapping of places")


def _checked(given: Iterable[tuple[str, str, Any]], source: object) -> Places:
    """Places from what messages call each, its name, and its GeoJSON or shapely geometry."""
    places: Places = {}
    for where, name, description in given:
        geometry = _point_or_area(description, where)
        name = one_line(name)
        if not name or name in places:
            fault = f"repeats the name {name!r}" if name else "has no name"
            raise DataError(f"{where} {fault}; give each place a name of its own.")
        if len(places) == MOST_PLACES:
            raise DataError(f"{source} has more than {MOST_PLACES:,} places; split it.")
        places[name] = geometry
    if not places:
        raise DataError(f"{source} holds no place; give at least one.")
    return places


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise DataError(f"{path} is larger than {MOST_BYTES >> 20} MB; simplify its shapes, or split it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}); check its name and access.") from error
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, CSV UTF-8)."
        ) from error


def _csv_places(text: str, path: Path) -> Iterator[tuple[str, str, shapely.Geometry]]:
    """Where in the file each place stands, its name and its point."""
    lines = io.StringIO(text).readlines()
    try:
        start, delimiter, header = _find_header(lines, path)
        name, lon, lat = (header.index(column) for column in _HEADINGS)
        rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        for row in rows:
            if not "".join(row).strip() or _headings(row) == header:
                continue
            where = f"Line {start + rows.line_num} of {path}"
            if len(row) <= max(name, lon, lat) or "".join(row[len(header) :]).strip():
                raise DataError(
                    f"{where} does not have the header's {len(header)} cells; "
                    f"complete it, and put quotes around a cell that holds {delimiter!r}."
                )
            yield where, row[name], shapely.Point(_degrees(row[lon], where), _degrees(row[lat], where))
    except csv.Error as error:
        raise DataError(f"{path} is not a regular table ({error}); save it again as CSV.") from error


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The number of lines up to and with the header, the delimiter, and the headings."""
    for number, line in enumerate(lines[:_MOST_LINES_ABOVE_HEADER], start=1):
        for delimiter in _DELIMITERS:
            header = _headings(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if all(header.count(column) == 1 for column in _HEADINGS):
                return number, delimiter, header
    raise DataError(f"{path} has no header with the columns name, lon and lat, once each; add that line.")


def _headings(row: list[str]) -> list[str]:
    """A row's cells in lower case, with our own word for each column that we read."""
    cells = [cell.strip().lower() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    for column, spellings in _HEADINGS.items():
        cells = [column if re.fullmatch(spellings, cell) else cell for cell in cells]
    return cells


def _degrees(cell: str, where: str) -> float:
    # No longitude or latitude has thousands, so a comma can only be the decimal mark.
    match = _DEGREES.fullmatch(cell.strip().replace("\N{MINUS SIGN}", "-"))
    if match is None:
        raise DataError(f"{where} has {cell[:40]!r} for a position; give decimal degrees, such as -3.75.")
    return float(match[1].replace(",", "."))


def _geojson_places(text: str, path: Path) -> Iterator[tuple[str, str, Any]]:
    """Where in the file each place stands, its name and its geometry."""
    try:
        document = json.loads(text)
        features = list(document["features"] if document["type"] == "FeatureCollection" else [document])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is not GeoJSON ({error}); give a FeatureCollection.") from error
    for number, feature in enumerate(features, start=1):
        where = f"Feature {number} of {path}"
        try:
            properties = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
        except AttributeError as error:
            raise DataError(f"{where} is not a GeoJSON feature; give one with a name.") from error
        name = properties.get("name")
        yield where, "" if name is None else str(name), feature.get("geometry")


def _point_or_area(description: Any, where: str) -> shapely.Geometry:
    refusal = DataError(f"{where} is not one point or an area; give a Point or a Polygon.")
    try:
        geometry = description if isinstance(description, shapely.Geometry) else shape(description)
    except (ValueError, LookupError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
        raise refusal from error
    positions = shapely.get_coordinates(geometry)
    is_possible = (np.abs(positions) <= (360, 90)).all(axis=1)
    if not is_possible.all():
        lon, lat = positions[is_possible.argmin()]
        raise DataError(f"{where} lies at {lon:g}, {lat:g}; give longitude, then latitude, in degrees.")
    if len(positions) == 1:
        return shapely.Point(positions[0])
    parts = shapely.get_parts(shapely.get_parts(geometry))  # a collection may hold multi-polygons
    polygons = shapely.MultiPolygon([_over_date_line(part) for part in parts if part.geom_type == "Polygon"])
    # Borders that are drawn by hand often cross themselves.
    area = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    if not area.area > 0:
        raise refusal
    return area


def _over_date_line(polygon: shapely.Polygon) -> shapely.Polygon:
    """Without heights, and running on past 180 degrees if a border steps from 179 to -179."""
    steps = np.abs(np.diff(shapely.get_coordinates(polygon.exterior)[:, 0]))
    # A step of a whole turn is the edge of a band around the Earth.
    turn = 360 if ((steps > 180) & (steps < 360)).any() else 0
    return shapely.transform(
        polygon, lambda points: np.where(points[:, :1] < 0, np.add(points, (turn, 0)), points)
    )

import json

import pytest
import shapely

from openstl_llmdiff import InputError
from openstl_llmdiff.products import read_places

SQUARE = [[[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]]


def feature(kind, coordinates, **properties):
    return {
        "type": "Feature",
        "properties": properties,
        "geometry": {"type": kind, "coordinates": coordinates},
    }


@pytest.mark.parametrize(
    "text",
    [
        'name,lon,lat\n"Cádiz, port",-6.25,36.5\nNA,24,60\n',
        "\ufeffName;LAT;Lon;Height\r\nCádiz, port;36,5;-6,25;3\r\n;;;\r\nNA;60;24;\r\n",
        "sep=;\nMine;;\n\nLongitude; Lat ;name;\n\N{MINUS SIGN}6,25°; 36,5° ; Cádiz, port ;\n24;6E1;NA",
        'name,lon,lat\r"Cádiz,\rport","-6,25","36,5"\rNA,24,60',
        "name\tlon\tlat\nCádiz, port\t-6.25\t36.5\nNA\t+24.\t60\n",
    ],
)
def test_a_table_gives_the_same_places_however_it_was_saved(text, tmp_path):
    (tmp_path / "places.CSV").write_bytes(text.encode())
    expected = {"Cádiz, port": shapely.Point(-6.25, 36.5), "NA": shapely.Point(24, 60)}
    assert read_places(tmp_path / "places.CSV") == expected


def test_geojson_gives_points_and_areas_and_mends_a_border_that_crosses_itself(tmp_path):
    bow = [[[0, 0], [2, 2], [2, 0], [0, 2], [0, 0]]]
    features = [
        feature("Point", [24, 60, 12], Name=7),
        feature("MultiPolygon", [SQUARE], name="Square"),
        feature("Polygon", bow, name="Bow"),
    ]
    (tmp_path / "p.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    places = read_places(tmp_path / "p.geojson")
    assert (places["7"], places["Square"].area, places["Bow"].area) == (shapely.Point(24, 60), 1, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "name,x,y\nA,1,2", "no header with the columns name, lon and lat"),
        ("p.csv", "name,lon,lat\n", "holds no place"),
        ("p.csv", "name,lon,lat\nA,24,9,60,1", "Line 2 .* put quotes around"),
        ("p.csv", "name,lon,lat\nA,1,2\nB,1", "Line 3 .* 3 cells"),
        ("p.csv", "name,lon,lat\nA,nan,2", "'nan' for a position"),
        ("p.csv", "name,lon,lat\nA,400500,6800000", "in degrees"),
        ("p.csv", "name,lon,lat\nA,1,2\nA,3,4", "repeats the name 'A'"),
        ("p.csv", "name,lon,lat\nCádiz,1,2".encode("cp1252"), "save it as UTF-8"),
        ("p.xlsx", "", "not a .csv or .geojson"),
        ("p.geojson", "[1]", "not GeoJSON"),
        ("p.geojson", json.dumps(feature("Polygon", SQUARE)), "Feature 1 .* has no name"),
        ("p.geojson", json.dumps(feature("LineString", SQUARE[0], name="A")), "give a Point or a Polygon"),
        ("p.geojson", json.dumps(feature("Point", None, name="A")), "give a Point or a Polygon"),
    ],
)
def test_a_file_that_gives_no_sure_places_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        read_places(tmp_path / name)

"""Small writers of weather services' formats, for the data benchmark and the readers' tests.

Each takes the stored numbers with north up, and writes the header of a real product around them.
"""

import io
import struct
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import h5py
import numpy as np

OPERA_PROJECTION = "+proj=laea +lat_0=55 +lon_0=10 +x_0=1950000 +y_0=-2100000 +units=m +ellps=WGS84"
KNMI_PROJECTION = "+proj=stere +lat_0=90 +lon_0=0.0 +lat_ts=60.0 +a=6378.137 +b=6356.752 +x_0=0 +y_0=0"
PERIOD = timedelta(minutes=5)


def write_hdf5(path: Path, groups: Mapping[str, Any]) -> None:
    """Each value of `groups` is a dataset's array, or a group's attributes with text as bytes."""
    with h5py.File(path, "w") as file:
        for name, content in groups.items():
            if isinstance(content, np.ndarray):
                file.create_dataset(name, data=content, compression="gzip")
                continue
            attrs = {
                key: np.bytes_(value) if isinstance(value, str) else value for key, value in content.items()
            }
            file.require_group(name).attrs.update(attrs)


def odim_groups(
    stored: np.ndarray, time: datetime, projection: str = OPERA_PROJECTION, pixel: float = 2000.0
) -> dict[str, Any]:
    """For `write_hdf5`: a rain rate in hundredths, whose north-west corner is the projection's origin."""
    import pyproj

    height, width = stored.shape
    where: dict[str, Any] = {
        "projdef": projection,
        "xscale": pixel,
        "yscale": pixel,
        "xsize": width,
        "ysize": height,
    }
    for corner, (column, row) in {
        "UL": (0, 0),
        "UR": (width, 0),
        "LL": (0, height),
        "LR": (width, height),
    }.items():
        lon, lat = pyproj.Proj(projection)(column * pixel, -row * pixel, inverse=True)
        where |= {f"{corner}_lon": lon, f"{corner}_lat": lat}
    period: dict[str, str] = {}
    for end, moment in ("start", time - PERIOD), ("end", time):
        period |= {f"{end}date": f"{moment:%Y%m%d}", f"{end}time": f"{moment:%H%M%S}"}
    return {
        "what": {"object": "COMP", "date": f"{time:%Y%m%d}", "time": f"{time:%H%M%S}"},
        "where": where,
        "dataset1/what": period,
        "dataset1/data1/what": {
            "quantity": "RATE",
            "gain": 0.01,
            "offset": 0.0,
            "nodata": 65535.0,
            "undetect": 0.0,
        },
        "dataset1/data1/data": stored,
    }


def knmi_groups(stored: np.ndarray, time: datetime) -> dict[str, Any]:
    """For `write_hdf5`: hundredths of a mm in five minutes, on the national grid of 1 km."""
    start, end = (f"{moment:%d-%b-%Y;%H:%M:%S}.000".upper() for moment in (time - PERIOD, time))
    numbers = {"column_offset": 0.0, "row_offset": 3650.0, "pixel_size_x": 1.0, "pixel_size_y": -1.0}
    numbers |= {"number_rows": stored.shape[0], "number_columns": stored.shape[1]}
    return {
        "overview": {"product_datetime_start": start, "product_datetime_end": end},
        "geographic": {"geo_dim_pixel": "KM,KM", **{f"geo_{key}": [value] for key, value in numbers.items()}},
        "geographic/map_projection": {"projection_proj4_params": KNMI_PROJECTION},
        "image1": {"image_geo_parameter": "ACCUMULATED_PRECIPITATION_[MM]"},
        "image1/calibration": {
            "calibration_formulas": "GEO=0.01*PV+0.0",
            "calibration_missing_data": [65535],
            "calibration_out_of_image": [65535],
        },
        "image1/image_data": stored,
    }


def fmi_pgm(stored: np.ndarray, time: datetime) -> bytes:
    """Bytes of reflectivity, between the corners of the national composite."""
    comments = (
        f"obstime {time:%Y%m%d%H%M}",
        "param CorrectedReflectivity",
        "metersperpixel_x 999.674053",
        "metersperpixel_y 999.62859",
        "type stereographic",
        "centrallongitude 25",
        "centrallatitude 90",
        "truelatitude 60",
        "bottomleft 18.600000 57.930000",
        "topright 34.903000 69.005000",
    )
    lines = ["P5", *(f"# {comment}" for comment in comments), f"{stored.shape[1]} {stored.shape[0]}", "255\n"]
    return "\n".join(lines).encode() + stored.tobytes()


def radolan(
    stored: np.ndarray, time: datetime, product: str = "RY", version: int = 3, more: str = ""
) -> bytes:
    """Words of hundredths of a mm in five minutes, or bytes of reflectivity. `more` are further fields."""
    rows, columns = stored.shape
    precision = "E-02" if stored.itemsize == 2 else "E+00"
    start = f"{product}{time:%d%H%M}10000{time:%m%y}BY"
    end = f"VS{version:2}SW   2.13.1PR {precision}INT   5GP{rows:4}x{columns:4}{more}MS 10<boo,ros> \x03"
    size = len(start) + 10 + len(end) + stored.nbytes
    return f"{start}{size:10}{end}".encode() + stored[::-1].astype(f"<u{stored.itemsize}").tobytes()


def mrms_grib(
    values: np.ndarray, time: datetime, parameter: tuple[int, int] = (6, 1), bits: int = 16
) -> bytes:
    """Values in tenths, as a PNG of 8, 16 or 24 bits, in hundredths of a degree from 55 N and 130 W."""
    from PIL import Image

    rows, columns = values.shape
    lowest = float(np.rint(values.min() * 10))
    png = io.BytesIO()
    numbers = np.rint(values * 10 - lowest).astype(">u4")
    as_colours = numbers[..., None].view("u1")[..., 1:]
    Image.fromarray(as_colours if bits == 24 else numbers.astype(f"u{bits // 8}")).save(png, "PNG")
    step, north, west = 10_000, 54_995_000, 230_005_000
    south, east = north - (rows - 1) * step, west + (columns - 1) * step
    grid = struct.pack(">BIBBHB", 0, values.size, 0, 0, 0, 2) + bytes(15)
    grid += struct.pack(">IIIIIIBIIIIB", columns, rows, 0, 0, north, west, 48, south, east, step, step, 0)
    sections = {
        1: struct.pack(">HHBBBHBBBBBBB", 161, 0, 2, 1, 3, *time.timetuple()[:6], 2, 7),
        3: grid,
        4: struct.pack(">HHBBB", 0, 0, *parameter, 8) + bytes(10) + b"\x66" + bytes(5) + b"\xff" + bytes(5),
        5: struct.pack(">IHfHHBB", values.size, 41, lowest, 0, 1, bits, 0),
        6: b"\xff",
        7: png.getvalue(),
    }
    body = b"".join(
        struct.pack(">IB", len(content) + 5, number) + content for number, content in sections.items()
    )
    return struct.pack(">4sHBBQ", b"GRIB", 0, 209, 2, len(body) + 20) + body + b"7777"


def meteoswiss_gif(stored: np.ndarray, time: datetime, product: str = "AQC") -> bytes:
    """(640, 710) bytes, with the comment of a five-minute sum."""
    from PIL import Image

    image = Image.fromarray(stored).convert("P")
    gif = io.BytesIO()
    comment = f"generated by Meteoswiss\nPRDT={product}{time:%y%j%H%M} ACCUm=000005"
    image.save(gif, "GIF", comment=comment, optimize=False)
    return gif.getvalue()


def write_bom(path: Path, stored: np.ndarray, time: datetime) -> None:
    """Twentieths of a mm in five minutes on 0.5 km, as the Australian Bureau of Meteorology's NetCDF."""
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        for name, moment in ("start_time", time - PERIOD), ("valid_time", time):
            variable = file.createVariable(name, "i8")
            variable.units = "seconds since 1970-01-01 00:00:00 UTC"
            variable[...] = netCDF4.date2num(moment, variable.units)
        for name, length, direction in zip("yx", stored.shape, (-1, 1), strict=True):
            file.createDimension(name, length)
            km = direction * (np.arange(length) - length // 2) / 2
            variable = file.createVariable(name, "f4", name)
            variable.setncatts({"units": "km", "valid_min": km.min(), "valid_max": km.max()})
            variable[:] = km
        file.createVariable("proj", "i1").setncatts(
            {
                "grid_mapping_name": "albers_conical_equal_area",
                "semi_major_axis": 6378137.0,
                "inverse_flattening": 298.257222101,
                "standard_parallel": [-18.0, -36.0],
                "longitude_of_central_meridian": 144.752,
                "latitude_of_projection_origin": -37.852,
            }
        )
        rain = file.createVariable("precipitation", "i2", ("y", "x"), zlib=True, fill_value=-1)
        rain[:] = stored
        rain.setncatts({"units": "kg m-2", "scale_factor": 0.05, "grid_mapping": "proj"})

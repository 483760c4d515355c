"""Files that are cut, altered or absurdly large: a result or one sentence, in little memory."""

import gzip
import struct
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.benchmarks import radar_files
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading

MEMORY_CAP = 100e6
FORMATS = ["pgm", "pgm.gz", "radolan", "grib", "gif", "odim", "knmi", "classic", "npy"]


@pytest.fixture
def content(request, stored, noon, rain, tmp_path):
    path = tmp_path / "clean.npy"
    pgm = radar_files.fmi_pgm(stored.astype("u1") // 2, noon)
    writers = {
        "pgm": lambda: path.write_bytes(pgm),
        "pgm.gz": lambda: path.write_bytes(gzip.compress(pgm, mtime=0)),
        "radolan": lambda: path.write_bytes(radar_files.radolan(np.eye(450, dtype="u2"), noon)),
        "grib": lambda: path.write_bytes(radar_files.mrms_grib(np.eye(8), noon)),
        "gif": lambda: path.write_bytes(radar_files.meteoswiss_gif(np.eye(640, 710, dtype="u1") * 99, noon)),
        "odim": lambda: radar_files.write_hdf5(path, radar_files.odim_groups(stored, noon)),
        "knmi": lambda: radar_files.write_hdf5(path, radar_files.knmi_groups(stored, noon)),
        "classic": lambda: rain.to_netcdf(path, format="NETCDF3_CLASSIC", unlimited_dims=["time"]),
        "npy": lambda: np.save(path, rain.values[0]),
    }
    writers[request.param]()
    return path.read_bytes()


@pytest.fixture
def outcome(tmp_path):
    """The last frame of a file with this content, or None if it is refused in one sentence."""

    def read(content):
        (tmp_path / "radar").write_bytes(content)
        reading = Reading(units="mm/h", pixel_km=2) if b"NUMPY" in content[:8] else None
        try:
            return open_archive(tmp_path / "radar", reading).frames[-1].linear()
        except ol.InputError as error:
            assert "\n" not in str(error) and "radar" in str(error)
            return None

    return read


@pytest.mark.parametrize("content", FORMATS, indirect=True)
def test_a_file_that_is_cut_anywhere_is_refused_or_whole(content, outcome):
    whole = outcome(content)
    assert whole is not None
    lengths = np.random.default_rng(0).integers(0, [min(300, len(content))] * 6 + [len(content)] * 6)
    for length in (*lengths, len(content) - 1, len(content) - 5):
        found = outcome(content[:length])
        assert found is None or np.array_equal(found, whole, equal_nan=True), length


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("content", FORMATS, indirect=True)
def test_a_flipped_bit_in_a_header_never_gives_a_crash_or_other_pixels(content, outcome):
    whole, random = outcome(content), np.random.default_rng(0)
    for position in random.integers(0, min(200, len(content)), 15):
        altered = bytearray(content)
        altered[position] ^= 1 << random.integers(8)
        found = outcome(bytes(altered))
        assert found is None or found.shape == whole.shape, position


def huge_hdf5(path, groups, name):
    del groups[name]
    radar_files.write_hdf5(path, groups)
    with h5py.File(path, "a") as file:
        file.create_dataset(name, (60_000, 60_000), "u2", chunks=(100, 100))


def huge_netcdf(path, **lengths):
    with netCDF4.Dataset(path, "w") as file:
        for dim, length in lengths.items():
            file.createDimension(dim, length)
            file.createVariable(dim, "f8", dim, chunksizes=[2]).units = (
                "km" if dim != "time" else "days since 2024-1-1"
            )
        file.createVariable("rain", "f4", list(lengths), chunksizes=[2] * len(lengths)).units = "mm/h"


def huge_grib(time):
    content = radar_files.mrms_grib(np.eye(8), time)
    return content.replace(struct.pack(">II", 8, 8), struct.pack(">II", 60_000, 60_000), 1)


def gzip_bomb(start):
    """1 GB of zeros after `start`, in members of which the last declares a small size."""
    return gzip.compress(start) + gzip.compress(bytes(2**20)) * 2**10


ABSURD = {
    "pgm": lambda path, stored, time: path.write_bytes(b"P5\n60000 60000\n255\n"),
    "pgm bomb": lambda path, stored, time: path.write_bytes(
        gzip_bomb(radar_files.fmi_pgm(stored.astype("u1"), time))
    ),
    "gzip's size": lambda path, stored, time: path.write_bytes(
        gzip_bomb(b"\x89HDF\r\n\x1a\n")[:-4] + b"\xff" * 4
    ),
    "radolan": lambda path, stored, time: path.write_bytes(
        radar_files.radolan(stored, time).replace(b"   6x   8", b"9999x9999")
    ),
    "grib": lambda path, stored, time: path.write_bytes(huge_grib(time)),
    "odim": lambda path, stored, time: huge_hdf5(
        path, radar_files.odim_groups(stored, time), "dataset1/data1/data"
    ),
    "knmi": lambda path, stored, time: huge_hdf5(
        path, radar_files.knmi_groups(stored, time), "image1/image_data"
    ),
    "netcdf frame": lambda path, stored, time: huge_netcdf(path, y=60_000, x=60_000),
    "netcdf axis": lambda path, stored, time: huge_netcdf(path, time=10**9, y=4, x=4),
}


@pytest.mark.parametrize("kind", ABSURD)
def test_an_absurd_size_is_refused_before_it_is_allocated(kind, stored, noon, tmp_path):
    path = tmp_path / "radar_202406011200"
    ABSURD[kind](path, stored, noon)
    tracemalloc.start()
    try:
        with pytest.raises(ol.InputError, match="declares"):
            open_archive(path).frames[0].linear()
        assert tracemalloc.get_traced_memory()[1] < MEMORY_CAP
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format_", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_a_classic_file_that_lacks_its_last_bytes_is_never_dry_weather(
    format_, unlimited, rain, outcome, tmp_path
):
    with netCDF4.Dataset(tmp_path / "clean", "w", format=format_) as file:
        timed = rain.assign_coords(time=("time", [0.0, 10, 20], {"units": "minutes since 2020-07-01"}))
        timed.to_dataset().dump_to_store(xr.backends.NetCDF4DataStore(file), unlimited_dims=unlimited)
    content = (tmp_path / "clean").read_bytes()
    for pack in bytes, gzip.compress:
        np.testing.assert_allclose(outcome(pack(content)), rain[-1], rtol=1e-6)
        assert outcome(pack(content[:-1])) is None

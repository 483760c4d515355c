"""NetCDF by the CF conventions, in its classic formats and on HDF5."""

import math
from functools import partial
from typing import IO, Any

import numpy as np

from openstl_llmdiff.radar.cf import Index, from_groups
from openstl_llmdiff.radar.files import HDF5_MARK, RadarFile
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.signature import refuse_own_forecast
from openstl_llmdiff.radar.times import time_in_name

_CLASSIC_MARKS = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_UNDECODED: dict[str, Any] = dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_timedelta", "concat_characters", "decode_coords"), False
)
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))
"""By the numbers of the classic formats' types: byte, char, short, int, float, double, and unsigned ones."""


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the mark of HDF5 or of a classic format."""
    return head.startswith((HDF5_MARK, *_CLASSIC_MARKS))


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """The radar variable of any group."""
    import xarray as xr

    with file.stream() as stream:
        if stream.read(4) in _CLASSIC_MARKS:
            size = len(file.content()) if file.compression else file.path.stat().st_size
            _ClassicHeader(stream, size).check()
    with _opened(file) as root:
        # `xr.open_dataset` would first import every backend that any installed package offers.
        backend = xr.backends.StoreBackendEntrypoint()
        groups = {
            group.path: backend.open_dataset(xr.backends.NetCDF4DataStore(group), **_UNDECODED)
            for group in _walk(root)
        }
        refuse_own_forecast(groups["/"].attrs.get("source"), file)
        stamp = time_in_name(file.path, reading.time_format)
        return from_groups(groups, reading, file.name, stamp, partial(_fetch, file))


def _opened(file: RadarFile) -> Any:
    import netCDF4

    if not file.compression:
        return netCDF4.Dataset(file.path)
    # The library reads a classic header in whole blocks, which may reach past the end of a small file.
    return netCDF4.Dataset("unpacked.nc", memory=file.content() + bytes(4096))


def _walk(group: Any) -> list[Any]:
    return [group, *(descendant for child in group.groups.values() for descendant in _walk(child))]


def _fetch(file: RadarFile, name: str, index: Index) -> np.ndarray:
    # Opening the file for each read keeps loader workers from sharing one handle.
    with _opened(file) as root:
        variable = root[name]
        variable.set_auto_maskandscale(False)
        return np.asarray(variable[index])


class _ClassicHeader:
    """Finds where a classic file's data should end. The library reads what is cut off as zeros."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self.stream, self.size = stream, size
        stream.seek(3)
        version = self._number(1)
        self.count_bytes = 8 if version == 5 else 4
        self.offset_bytes = 4 if version == 1 else 8

    def check(self) -> None:
        """Refuse a file that ends before its last variable does."""
        records = self._count()
        lengths = []
        for _ in self._list():
            self._skip(self._count())
            lengths.append(self._count())
        self._skip_attributes()
        # Where each variable begins, and its bytes, or its bytes in one record.
        fixed: list[tuple[int, int]] = []
        in_records: list[tuple[int, int]] = []
        for _ in self._list():
            self._skip(self._count())
            shape = [lengths[self._count()] for _ in range(min(self._count(), self.size))]
            self._skip_attributes()
            size = _TYPE_BYTES[self._number(4)] * math.prod(length or 1 for length in shape)
            self._count()
            (in_records if 0 in shape else fixed).append((self._number(self.offset_bytes), size))
        # Variables are padded to 4 bytes within a record, unless there is only one.
        record_bytes = sum(size + (-size % 4 if len(in_records) > 1 else 0) for _, size in in_records)
        ends = [begin + size for begin, size in fixed]
        ends += [begin + (records - 1) * record_bytes + size for begin, size in in_records if records]
        if max(ends, default=0) > self.size:
            raise ValueError("it is cut short")

    def _number(self, size: int) -> int:
        content = self.stream.read(size)
        if len(content) < size:
            raise ValueError("it is cut short")
        return int.from_bytes(content, "big")

    def _count(self) -> int:
        return self._number(self.count_bytes)

    def _list(self) -> range:
        self._number(4)  # the tag, which says what the list holds
        return range(self._count())

    def _skip(self, size: int) -> None:
        if self.stream.tell() + size > self.size:
            raise ValueError("it is cut short")
        self.stream.seek(size + -size % 4, 1)

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(self._count())
            type_bytes = _TYPE_BYTES[self._number(4)]
            self._skip(self._count() * type_bytes)

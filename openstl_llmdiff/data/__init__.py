"""Radar sequences on disk, and the scale that their codes stand for."""

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.scale import Scale, to_codes, to_unit
from openstl_llmdiff.data.archive import ArchiveDataset
from openstl_llmdiff.data.export import OpenSTLExportDataset
from openstl_llmdiff.data.sevir import SEVIRDataset
from openstl_llmdiff.data.synthetic import write_storms

__all__ = [
    "MISSING",
    "ArchiveDataset",
    "OpenSTLExportDataset",
    "SEVIRDataset",
    "Scale",
    "to_codes",
    "to_unit",
    "write_storms",
]

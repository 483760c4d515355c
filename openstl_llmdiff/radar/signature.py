"""How our own forecasts are told from radar, when both lie in one folder."""

from pathlib import Path

import h5py
from PIL import Image

SIGNATURE = "openstl-llmdiff"
"""The `source` attribute of a forecast's NetCDF file, and the comment of its GIF."""


def is_forecast(path: Path) -> bool:
    """False for a file that cannot be opened, whose reader will say why."""
    suffix, mark = path.suffix.lower(), None
    try:
        if suffix in (".nc", ".nc4"):
            with h5py.File(path) as file:
                mark = file.attrs.get("source")
        elif suffix == ".gif":
            with Image.open(path) as image:
                mark = image.info.get("comment")
    except Exception:  # damaged files make readers fail in arbitrary ways
        return False
    return isinstance(mark, str | bytes) and mark in (SIGNATURE, SIGNATURE.encode())

"""How our own forecasts are told from radar, when both lie in one folder."""

from pathlib import Path

from openstl_llmdiff.radar.files import NotObservedError

SIGNATURE = "openstl-llmdiff"
"""What our files name as their maker: the `source` of NetCDF and GeoTIFF, a GIF's comment, and so on."""


class OwnForecastError(NotObservedError):
    """The file is one that we wrote."""


def refuse_own_forecast(mark: object, source: object) -> None:
    """Refuse a file whose `source` attribute or comment is ours."""
    if _is_signature(mark):
        raise OwnForecastError(
            f"{source} is a forecast that llmdiff wrote; name observed radar, or a folder with some."
        )


def is_forecast(path: Path) -> bool:
    """Whether we wrote this NetCDF file or GIF. False for a file that cannot be opened."""
    suffix, mark = path.suffix.lower(), None
    try:
        if suffix in (".nc", ".nc4"):
            import h5py

            with h5py.File(path) as file:
                mark = file.attrs.get("source")
        elif suffix == ".gif":
            from PIL import Image

            with Image.open(path) as image:
                mark = image.info.get("comment")
    except Exception:  # damaged files make readers fail in arbitrary ways
        return False
    return _is_signature(mark)


def _is_signature(mark: object) -> bool:
    return isinstance(mark, str | bytes) and mark in (SIGNATURE, SIGNATURE.encode())

"""Replays forecasts from a file, so that any rival goes through the same scores and reports."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import CODES
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import forecast_to_unit
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.methods.base import Untrained
from openstl_llmdiff.methods.sampling import Sampling


class SavedForecasts(Untrained):
    """Gives each sample all the members that an HDF5 file holds for its id.

    The file has `ids`, N strings, and `forecast`, numbers of shape (N, M, T, H, W), with an axis after T
    if there are several channels. The attribute `units` of `forecast` is "codes", or the scale's units.

    Args:
        shape: The frames in and out, and their size.
        scale: What the codes stand for.
        path: The file.

    Raises:
        DataError: The file cannot be read, or has another layout.
    """

    def __init__(self, shape: Settings, scale: Settings, path: str | Path) -> None:
        super().__init__(shape, scale)
        self.path = Path(path).expanduser()
        try:
            with h5py.File(self.path) as file:
                ids = file["ids"].asstr("utf-8")[()].tolist()
                stored_shape = file["forecast"].shape
                units = file["forecast"].attrs.get("units")
        except (AttributeError, KeyError, OSError, TypeError, UnicodeError) as error:
            raise DataError(
                f"{self.path} is not an HDF5 file with the strings `ids` and the array `forecast`; write it "
                "with `llmdiff test --save-forecasts`, or as docs/evaluation.md shows."
            ) from error
        self._units = units.decode() if isinstance(units, bytes) else units
        self._check_layout(stored_shape, ids)
        self._rows = {sample_id: row for row, sample_id in enumerate(ids)}

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """Read the samples' members. Like any forecast, they are clipped to the range of the codes."""
        with h5py.File(self.path) as file:
            values = np.stack([self._read(file["forecast"], sample_id) for sample_id in ids])
        if self._units != CODES:
            values = self.scale.from_physical(values)
        codes = torch.from_numpy(values.astype(np.float32)).to(observed.device)
        codes = codes.reshape(*codes.shape[:3], *observed.shape[2:])
        return {"forecast": forecast_to_unit(codes)}

    def _check_layout(self, stored_shape: tuple[int, ...], ids: Sequence[str]) -> None:
        shape = self.shape
        channels = (shape.channels,) if shape.channels > 1 else ()
        one_member = (shape.predicted, *channels, shape.height, shape.width)
        if stored_shape[2:] != one_member or stored_shape[0] != len(ids) or 0 in stored_shape:
            raise DataError(
                f"The forecast in {self.path} has shape {stored_shape}; for its ids and this config, give "
                f"({len(ids)}, members, {', '.join(map(str, one_member))})."
            )
        if len(set(ids)) < len(ids):
            raise DataError(f"{self.path} has an id more than once; give one forecast for each sample.")
        # Values on 0..1 or in mm/h would pass for light rain in codes, so the file must say which they are.
        if self._units not in (CODES, self.scale.units):
            raise DataError(
                f"The forecast in {self.path} has the units {self._units!r}; set its attribute `units` to "
                f"{CODES!r}, for values on 0..255, or to {self.scale.units!r}."
            )

    def _read(self, forecast: h5py.Dataset, sample_id: str) -> np.ndarray:
        if sample_id not in self._rows:
            raise DataError(
                f"{self.path} has no forecast for the sample {sample_id!r}; replay it with the data and "
                "--split that it was made for."
            )
        members = forecast[self._rows[sample_id]]
        if np.isnan(members).any():
            raise DataError(f"The forecast for {sample_id!r} in {self.path} holds NaN; give 0 for no rain.")
        return members

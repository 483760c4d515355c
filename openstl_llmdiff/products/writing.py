"""Writing a forecast's files, all in one pass over its lead times."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from openstl_llmdiff.core.files import prepare_output, refuse_foreign, writing
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.netcdf import netcdf_writer, round_as_stored
from openstl_llmdiff.products.request import Request
from openstl_llmdiff.products.stream import Snapshot, stream_products
from openstl_llmdiff.radar.signature import is_forecast


def write_forecast(forecast: Forecast, out: Path, **products: Any) -> None:
    """Write."""
    request = Request(**products)
    quantities = request.quantities(forecast)
    prepare_output(out, ".nc")
    refuse_foreign(out, is_forecast)
    if quantities[0].is_linear:
        forecast = replace(forecast, lead_times=map(round_as_stored, forecast))
    with ExitStack() as stack:
        draft = stack.enter_context(writing(out))
        receivers = [stack.enter_context(netcdf_writer(draft, forecast, quantities, request.members))]
        progress = stack.enter_context(tqdm(total=len(forecast.lead_minutes), disable=None, leave=False))

        def receive(snapshot: Snapshot) -> None:
            for receiver in receivers:
                receiver(snapshot)
            if snapshot.quantity.period is None:
                progress.update()

        stream_products(forecast, quantities, receive)

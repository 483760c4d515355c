"""Forecast from a checkpoint and the latest radar frames, to a CF NetCDF file."""

import argparse
from pathlib import Path
from typing import Any

from openstl_llmdiff.cli.reading import add_reading_arguments, reading_from
from openstl_llmdiff.core.files import prepare_output, refuse_inputs
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.core.units import QUANTITIES
from openstl_llmdiff.radar.feed import observe_files
from openstl_llmdiff.radar.listing import inputs_among
from openstl_llmdiff.radar.times import parse_time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a trained model, such as WORK_DIR/model.pth")
    add("inputs", nargs="+", metavar="INPUT", help="radar files, Zarr stores or folders, in any order")
    add("--out", type=Path, required=True, metavar="FILE.nc", help="write the forecast here")
    add("--gif", type=Path, metavar="FILE.gif", help="animate the forecast here")
    add("--ensemble", nargs="?", type=int, metavar="N", help="members (the model's own number)")
    add("--seed", type=int, default=0, metavar="N", help="of the members' noise (0)")
    add("--horizon", type=float, metavar="MINUTES", help="how far to forecast (as far as in training)")
    add("--issue-time", metavar="TIME", help="forecast from this time, such as 2019-06-10T00:30 (the latest)")
    add("--quantity", choices=QUANTITIES, help="of the output and its thresholds (the model's)")
    add("--thresholds", nargs="+", type=float, metavar="X", help="for the exceedance probabilities")
    add("--llama", metavar="SOURCE", help="the frozen layer's folder or hub name, if it has moved")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from openstl_llmdiff.inference import load
    from openstl_llmdiff.products.writing import write_forecast

    reading = reading_from(args)
    issue_time = parse_time(args.issue_time, "--issue-time") if args.issue_time else None
    refuse_inputs([args.out, args.gif], [args.checkpoint, *inputs_among(args.inputs, [args.out, args.gif])])
    prepare_output(args.out, ".nc")
    prepare_output(args.gif, ".gif")

    model = load(args.checkpoint, llama=args.llama)
    observation = observe_files(args.inputs, model.needs, reading, issue_time)
    forecast = model.stream(observation, args.ensemble, args.horizon, args.seed)
    write_forecast(forecast, args.out, quantity=args.quantity, thresholds=args.thresholds)
    members = counted(forecast.member_count, "member")
    print(f"{args.out} holds {members}, up to {forecast.lead_minutes[-1]:g} minutes ahead.")
    if args.gif:
        _animate(args.gif, args.out, forecast, args.quantity or forecast.units.quantity)


def _animate(path: Path, written: Path, forecast: Any, quantity: str) -> None:
    from dataclasses import replace

    import xarray as xr

    from openstl_llmdiff.products.animation import animate_forecast

    units, grid = replace(forecast.units, quantity=quantity), forecast.grid
    # The picture has a few hundred pixels a side.
    step = max(1, max(grid.shape) // 1000)
    with xr.open_dataset(written) as product:
        shown = product.isel(grid.turn).isel(dict.fromkeys(grid.dims, slice(None, None, step)))
        panels = {"Forecast": shown[quantity][0].values}
        if forecast.member_count > 1:
            mean = shown[f"{quantity}_mean"].values
            panels = {"Member 1": panels["Forecast"], f"Mean of {forecast.member_count} members": mean}
    scale = Scale(quantity, forecast.lead_minutes[0], grid.pixel_km)
    animate_forecast(
        path,
        scale.from_physical(units.from_linear(forecast.observed[:, ::step, ::step])),
        {name: scale.from_physical(values) for name, values in panels.items()},
        scale,
        forecast.issue_time,
        aspect=grid.sides[0] / grid.sides[1],
    )

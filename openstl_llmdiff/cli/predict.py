"""Forecast from a checkpoint and the latest radar frames, to a CF NetCDF file."""

import argparse
import math
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from openstl_llmdiff.checkpoints.loading import load
from openstl_llmdiff.cli.options import parse_override
from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import prepare_output, refuse_inputs
from openstl_llmdiff.core.units import QUANTITIES
from openstl_llmdiff.products.animation import animate_forecast
from openstl_llmdiff.products.dataset import make_product, output_units, write_product
from openstl_llmdiff.radar.latest import Observation, observe
from openstl_llmdiff.radar.opening import find_files, open_radar
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import parse_time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a trained model, such as WORK_DIR/model.pth")
    add("inputs", nargs="+", metavar="INPUT", help="radar files, Zarr stores or folders, in any order")
    add("--out", type=Path, required=True, metavar="FILE.nc", help="write the forecast here")
    add("--gif", type=Path, metavar="FILE.gif", help="animate the forecast here")
    add("--ensemble", nargs="?", type=int, default=1, metavar="N", help="members (1; without N, the model's)")
    add("--seed", type=int, default=0, metavar="N", help="of the members' noise (0)")
    add("--horizon", type=float, metavar="MINUTES", help="how far to forecast (as far as in training)")
    add("--issue-time", metavar="TIME", help="forecast from this time, such as 2019-06-10T00:30 (the latest)")
    add("--quantity", choices=QUANTITIES, help="of the output and its thresholds (the model's)")
    add("--thresholds", nargs="+", type=float, metavar="X", help="for the exceedance probabilities")
    add("--llama", metavar="SOURCE", help="the frozen layer's folder or hub name, if it has moved")

    add = parser.add_argument_group("what the files do not say").add_argument
    add("--variable", metavar="NAME", help="the radar variable of NetCDF or Zarr")
    add("--units", help="such as mm/h, mm, mm/5min, dBZ or kg/m2")
    add("--zr", nargs=2, type=float, metavar=("A", "B"), help="Z = A R^B (the service's, or 200 and 1.6)")
    add("--pixel-km", type=float, metavar="KM", help="the size of a pixel")
    add("--minutes", type=float, help="between the frames of a .npy file")
    add("--start", metavar="TIME", help="of the first frame of a .npy file")
    add("--time-format", metavar="PATTERN", help="how file names start, such as AQC%%y%%j%%H%%M")
    add("--importer", metavar="NAME", help="pysteps' importer, such as mch_gif")
    add("--importer-options", nargs="+", default=[], metavar="K=V", help="the importer's arguments")


def run(args: argparse.Namespace) -> None:
    given = {field.name: getattr(args, field.name) for field in fields(Reading)}
    given["importer_options"] = dict(map(parse_override, args.importer_options))
    reading = Reading(**given)
    issue_time = parse_time(args.issue_time, "--issue-time") if args.issue_time else None
    if args.horizon is not None and not 0 < args.horizon < math.inf:
        raise ConfigError(f"--horizon is {args.horizon:g}; give a positive number of minutes.")
    files = find_files(args.inputs, reading)
    refuse_inputs([args.out, args.gif], [args.checkpoint, *files])
    prepare_output(args.out, ".nc")
    prepare_output(args.gif, ".gif")

    model = load(args.checkpoint, llama=args.llama)
    observation = observe(
        open_radar(files, reading, model.scale), model.scale, model.shape.observed, issue_time
    )
    leads = args.horizon and math.ceil(args.horizon / model.scale.minutes)
    forecaster = partial(model.forecast, members=args.ensemble, seed=args.seed, leads=leads)
    product = make_product(observation, forecaster, args.quantity, args.thresholds)
    write_product(product, args.out)
    members, minutes = product.sizes["member"], float(product.forecast_period[-1])
    print(f"{args.out} holds {members} member{'s' * (members > 1)}, up to {minutes:g} minutes ahead.")
    if args.gif:
        _animate(args.gif, product, observation, args.quantity)


def _animate(path: Path, product: Any, observation: Observation, quantity: str | None) -> None:
    units, grid = output_units(observation, quantity), observation.conversion.grid
    # The picture has a few hundred pixels a side.
    step = max(1, max(grid.shape) // 1000)
    shown = product.isel(grid.turn).isel(dict.fromkeys(grid.dims, slice(None, None, step)))
    members = shown[units.quantity].values
    panels = {
        "Member 1": members[0],
        f"Mean of {len(members)} members": shown[f"{units.quantity}_mean"].values,
    }
    if len(members) == 1:
        panels = {"Forecast": members[0]}
    observed = observation.codes[:, ::step, ::step]
    scale = replace(observation.conversion.scale, quantity=units.quantity)
    animate_forecast(
        path,
        scale.from_physical(
            units.from_linear(np.where(observed == MISSING, np.nan, VIL_CURVE.decode(observed)))
        ),
        {name: scale.from_physical(values) for name, values in panels.items()},
        scale,
        observation.time,
        aspect=grid.sides[0] / grid.sides[1],
    )

"""Forecast from the latest radar frames, to a CF NetCDF file and any of GeoTIFFs, series, a map and a GIF."""

import argparse
from pathlib import Path

from openstl_llmdiff.cli.reading import add_reading_arguments, reading_from
from openstl_llmdiff.core.files import refuse_inputs
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.core.units import QUANTITIES

_FILES = ("out", "gif", "geotiff", "map", "series")
_PRODUCTS = ("quantity", "thresholds", "quantiles", "accumulate", "accumulation_thresholds", "members")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add = parser.add_argument
    add("checkpoint", metavar="MODEL", help="rain, or a trained model such as WORK_DIR/model.pth")
    add("inputs", nargs="+", metavar="INPUT", help="radar files, Zarr stores or folders, in any order")
    add("--ensemble", nargs="?", type=int, metavar="N", help="members (the model's own number)")
    add("--seed", type=int, default=0, metavar="N", help="of the members' noise (0)")
    add("--horizon", type=float, metavar="MINUTES", help="how far to forecast (the model's own)")
    add("--issue-time", metavar="TIME", help="forecast from this time, such as 2019-06-10T00:30 (the latest)")
    add("--max-age", type=float, metavar="MINUTES", help="refuse a newest frame that is older than this")
    add("--llama", metavar="SOURCE", help="the frozen layer's folder or hub name, if it has moved")

    add = parser.add_argument_group("products").add_argument
    add("--quantity", choices=QUANTITIES, help="of the output and its thresholds (the model's)")
    add("--thresholds", nargs="+", type=float, metavar="X", help="for the exceedance probabilities")
    add("--quantiles", nargs="+", type=float, default=(), metavar="Q", help="from 0 to 1, also of the totals")
    add("--accumulate", nargs="+", type=float, default=(), metavar="MINUTES", help="periods of rain totals")
    add("--accumulation-thresholds", nargs="+", type=float, metavar="MM", help="for the totals (1 5 10 20)")
    add("--no-members", dest="members", action="store_false", help="write the products alone")

    add = parser.add_argument_group("files").add_argument
    add("--out", type=Path, required=True, metavar="FILE.nc", help="write the forecast here")
    add("--geotiff", type=Path, metavar="DIR", help="a cloud-optimised GeoTIFF for each product and lead")
    add("--map", type=Path, metavar="FILE.html", help="a map in one file, which needs no network")
    add("--places", type=Path, metavar="FILE", help="a .csv of name, lon and lat, or .geojson with names")
    add("--series", type=Path, metavar="FILE.csv", help="the forecast at the places")
    add("--gif", type=Path, metavar="FILE.gif", help="animate the forecast here")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Forecast, and write the files that are asked for."""
    from openstl_llmdiff.inference import load
    from openstl_llmdiff.inference.memory import room_for
    from openstl_llmdiff.products.writing import write_forecast
    from openstl_llmdiff.radar.feed import observe_files
    from openstl_llmdiff.radar.listing import inputs_among
    from openstl_llmdiff.radar.times import parse_time

    files = {name: getattr(args, name) for name in _FILES}
    products = {name: getattr(args, name) for name in _PRODUCTS}
    read_only = [Path(name) for name in (args.checkpoint, args.places) if name]
    refuse_inputs(files.values(), read_only)
    refuse_inputs([args.out, args.gif], inputs_among(args.inputs, [args.out, args.gif]))
    issue_time = parse_time(args.issue_time, "--issue-time") if args.issue_time else None

    model = load(args.checkpoint, llama=args.llama)
    observation = observe_files(args.inputs, model.needs, reading_from(args), issue_time, args.max_age)
    forecast = model.stream(observation, args.ensemble, args.horizon, args.seed)
    with room_for(forecast.member_count, 1 + len(args.accumulate), forecast.grid.shape):
        write_forecast(forecast, **files, places=args.places, **products)

    members = counted(forecast.member_count, "member")
    held = members if args.members else f"the products of {members}"
    print(f"{args.out} holds {held}, up to {forecast.lead_minutes[-1]:g} minutes ahead.")
    if others := [str(path) for name, path in files.items() if path and name != "out"]:
        print(f"Also written: {', '.join(others)}.")

"""The options of every command that reads radar files."""

import argparse

from openstl_llmdiff.cli.options import parse_override
from openstl_llmdiff.radar.reading import OPTIONS, Reading


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Add an option for each field of `Reading`."""
    add = parser.add_argument_group("what the files do not say").add_argument
    add("--variable", metavar="NAME", help="the radar variable, or an ODIM quantity")
    add("--units", help="such as mm/h, mm, mm/5min, dBZ or kg/m2")
    add("--nodata", type=float, metavar="VALUE", help="the stored value that means no coverage")
    add("--undetect", type=float, metavar="VALUE", help="the stored value that means dry")
    add("--zr", nargs=2, type=float, metavar=("A", "B"), help="Z = A R^B (the service's, or 200 and 1.6)")
    add("--pixel-km", type=float, metavar="KM", help="the size of a pixel on the ground")
    add("--minutes", type=float, help="between the frames of a .npy file")
    add("--start", metavar="TIME", help="of the first frame of a .npy file")
    add("--time-format", metavar="PATTERN", help="how file names start, such as AQC%%y%%j%%H%%M")
    add("--importer", metavar="NAME", help="pysteps' importer, such as saf_crri")
    add("--importer-options", nargs="+", default=[], metavar="K=V", help="the importer's arguments")


def reading_from(args: argparse.Namespace) -> Reading:
    """The `Reading` that the options of `add_reading_arguments` describe."""
    given = {name: getattr(args, name) for name in OPTIONS}
    given["importer_options"] = dict(map(parse_override, args.importer_options))
    return Reading(**given)

"""Score a method on the test split, beside its stage 1 and persistence."""

import argparse
import re
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from openstl_llmdiff.cli.options import add_config_arguments, config_from
from openstl_llmdiff.core.files import prepare_output, refuse_inputs
from openstl_llmdiff.engine import Test
from openstl_llmdiff.engine.distributed import process_group
from openstl_llmdiff.engine.testing import SPLITS
from openstl_llmdiff.evaluation.labels import label, number, pairing_note
from openstl_llmdiff.evaluation.product_scores import PRODUCTS
from openstl_llmdiff.evaluation.protocols import PROTOCOLS, THRESHOLDS
from openstl_llmdiff.evaluation.results import Result, details_path
from openstl_llmdiff.evaluation.thresholds import SCORES, key_at, spell

_FIRST_ROWS = ("crps", "crps_fair", "mse", "mae", "csi_m", "spread_skill", "spread_correlation")
_PRODUCT_COLUMNS = ("csi_m", *(f"csi_{code}" for code in THRESHOLDS), "mse", "mae")
# Single thresholds of all but plain CSI and fair pooled CRPS are left to the file, products to their table.
_NOT_A_ROW = re.compile(
    r"(pod|sr|bias|hss|fss\d+|brier|.+_csi)_\d+|.+_crps_fair|(pmm|member|q\d+)_(csi_m|m.e)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("checkpoint", nargs="?", type=Path, help="the weights (WORK_DIR/model.pth)")
    parser.add_argument(
        "--ensemble", nargs="?", type=int, default=1, metavar="N", help="members (1; without N, the config's)"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="sampler steps, in place of the config's")
    parser.add_argument("--split", choices=SPLITS, default="test", help="the samples to score (test)")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="llmdiff", help="whose rules (llmdiff)")
    parser.add_argument(
        "--thresholds", nargs="+", type=float, metavar="X", help="also score at these, in the model's units"
    )
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="write all scores here, for `report`")
    parser.add_argument("--figure", type=Path, metavar="FILE.png", help="draw one sample's forecast here")
    parser.add_argument(
        "--sample", type=int, default=0, metavar="N", help="the sample for --figure and reports (0)"
    )


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    prepare_output(args.out, ".json")
    prepare_output(args.figure, ".png")
    outputs = [args.out, args.out and details_path(args.out), args.figure]
    refuse_inputs(outputs, [path for path in (args.config, args.checkpoint) if path])
    with process_group():
        test = Test(
            config, args.checkpoint, args.ensemble, args.steps, args.split, args.protocol, args.thresholds
        )
        if args.figure and is_main_process():
            test.draw(args.figure, args.sample)
        result = test.score(args.sample)
        if is_main_process():
            report(result, args.out)


def report(result: Result, out: Path | None) -> None:
    print(_tables(result.summary))
    if out is not None:
        result.write(out)


def _tables(result: dict[str, Any]) -> str:
    members, forecast = result["members"], result["forecast"]
    heading = (
        f"{result['samples']} {result['split']} samples" + ", only part of the split" * result["partial"]
    )
    heading += f"; {result['protocol']} protocol"
    heading += "; trained on a partial download" * result["partial_training"]
    if members > 1:
        heading += "; CRPS, Brier and spread are of the members, the rest of the ensemble mean unless named"
    titles = {"forecast": f"Forecast ({members} member{'s' * (members > 1)})", "stage1": "Stage 1"}
    columns = {
        titles.get(field, field.capitalize()): scores
        for field, scores in result.items()
        if isinstance(scores, dict) and field != "curves"
    }
    in_units = {
        key_at(score, value): f"{name} at {spell(value)} {result['threshold_units']}"
        for value in result.get("thresholds", ())
        for score, name in SCORES.items()
    }
    keys = [key for key in dict.fromkeys([*_FIRST_ROWS, *forecast]) if key in forecast]
    labels = {key: label(key) for key in keys if key not in in_units and not _NOT_A_ROW.fullmatch(key)}
    rows = [
        [name, *(number(key, scores.get(key)) for scores in columns.values())]
        for key, name in (labels | in_units).items()
    ]
    lines = ["", heading, *_aligned([["", *columns], *rows])]
    if note := pairing_note({"this forecast": result}):
        lines += ["", note]
    if "pmm_csi_m" in forecast:
        rows = [
            [name, *(number(key, forecast[prefix + key]) for key in _PRODUCT_COLUMNS)]
            for prefix, name in PRODUCTS.items()
        ]
        lines += ["", *_aligned([["Product", *map(label, _PRODUCT_COLUMNS)], *rows])]
    return "\n".join(lines)


def _aligned(cells: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    ]

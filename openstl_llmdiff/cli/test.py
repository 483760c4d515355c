"""Score a trained model on the test split, beside stage 1 and persistence."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from openstl_llmdiff.cli.options import add_config_arguments, config_from, prepare_output
from openstl_llmdiff.engine import Test
from openstl_llmdiff.engine.distributed import process_group
from openstl_llmdiff.errors import CheckpointError
from openstl_llmdiff.files import replacing

_ROWS = {
    "crps": "CRPS",
    "crps_fair": "Fair CRPS",
    "mse": "MSE (1e-3)",
    "mae": "MAE",
    "csi_m": "CSI-M",
    "spread_skill": "Spread/skill",
    "spread_correlation": "Spread correlation",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("checkpoint", nargs="?", type=Path, help="the weights (WORK_DIR/model.pth)")
    parser.add_argument(
        "--ensemble", nargs="?", type=int, default=1, metavar="N", help="members (1; without N, the config's)"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="sampler steps, in place of the config's")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="also write the scores here")
    parser.add_argument("--figure", type=Path, metavar="FILE.png", help="draw one sample's forecast here")
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="the sample to draw (0)")


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    prepare_output(args.out, ".json")
    prepare_output(args.figure, ".png")
    checkpoint = args.checkpoint or Path(config["work_dir"]) / "model.pth"
    if not args.checkpoint and not checkpoint.exists():
        raise CheckpointError(
            f"{checkpoint} does not exist: train first, or name a checkpoint or --work-dir."
        )
    with process_group():
        test = Test(config, checkpoint, args.ensemble, args.steps)
        if args.figure and is_main_process():
            test.draw(args.figure, args.sample)
        result = test.score()
        if is_main_process():
            report(result, args.out)


def report(result: dict[str, Any], out: Path | None) -> None:
    print(_table(result))
    if out is not None:
        with replacing(out) as draft:
            draft.write_text(json.dumps(_without_nan(result), indent=2) + "\n")


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, so an undefined score is null."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(result: dict[str, Any]) -> str:
    members = result["members"]
    titles = {"forecast": f"Forecast ({members} member{'s' * (members > 1)})", "stage1": "Stage 1"}
    columns = {
        titles.get(field, field.capitalize()): scores
        for field, scores in result.items()
        if isinstance(scores, dict)
    }
    names = [name for name in {**_ROWS, **result["forecast"]} if name in result["forecast"]]
    cells = [["", *columns]]
    for name in names:
        values = [scores.get(name) for scores in columns.values()]
        cells.append([_ROWS.get(name, name.upper().replace("_", "-")), *(_cell(name, v) for v in values)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
    heading = f"{result['samples']} test samples" + ", only part of the split" * result["partial"]
    if members > 1:
        heading += "; MSE, MAE and CSI are of the ensemble mean"
    return "\n".join(["", heading, *(line.rstrip() for line in lines)])


def _cell(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "undefined"
    return f"{1000 * value:.3f}" if name == "mse" else f"{value:.4f}"

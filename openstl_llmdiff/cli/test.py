"""Score a method on the test split, beside its stage 1 and persistence."""

import argparse
from pathlib import Path

from openstl_llmdiff.cli.options import add_config_arguments, config_from
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import prepare_output, refuse_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_config_arguments(parser)
    parser.add_argument("checkpoint", nargs="?", type=Path, help="the weights (WORK_DIR/model.pth)")
    parser.add_argument(
        "--ensemble", nargs="?", type=int, default=1, metavar="N", help="members (1; without N, the config's)"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="sampler steps, in place of the config's")
    parser.add_argument(
        "--split", choices=("val", "test"), default="test", help="the samples to score (test)"
    )
    parser.add_argument("--protocol", default="llmdiff", help="whose rules: llmdiff, cascast or flowcast")
    parser.add_argument(
        "--thresholds", nargs="+", type=float, metavar="X", help="also score at these, in the model's units"
    )
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="write all scores here, for `report`")
    parser.add_argument("--figure", type=Path, metavar="FILE.png", help="draw one sample's forecast here")
    parser.add_argument(
        "--sample", type=int, default=0, metavar="N", help="the sample for --figure and reports (0)"
    )
    parser.add_argument("--save-forecasts", type=Path, metavar="FILE.h5", help="write all members here")
    parser.add_argument(
        "--replay", type=Path, metavar="FILE.h5", help="score these saved forecasts, not the config's model"
    )


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from mmengine.dist import is_main_process

    from openstl_llmdiff.core.distributed import process_group
    from openstl_llmdiff.engine import Test
    from openstl_llmdiff.engine.testing import replaying
    from openstl_llmdiff.evaluation.figure import check_figure_path
    from openstl_llmdiff.evaluation.results import check_result_path, details_path
    from openstl_llmdiff.reporting import format_result

    config = config_from(args)
    if args.replay:
        if args.checkpoint:
            raise ConfigError("--replay scores a file of forecasts, and needs no checkpoint; leave one out.")
        config = replaying(config, args.replay)
    prepare_output(args.out, ".json")
    prepare_output(args.figure, ".png")
    outputs = [args.out, args.out and details_path(args.out), args.figure, args.save_forecasts]
    refuse_inputs(outputs, [path for path in (args.config, args.checkpoint, args.replay) if path])
    check_result_path(args.out)
    check_figure_path(args.figure)
    with process_group():
        test = Test(
            config, args.checkpoint, args.ensemble, args.steps, args.split, args.protocol, args.thresholds
        )
        if args.figure and is_main_process():
            test.draw(args.figure, args.sample)
        result = test.score(args.sample, args.save_forecasts)
        if is_main_process():
            print(format_result(result.summary))
            if args.out:
                result.write(args.out)

"""The start-up benchmark: what a user waits for before any work starts, beside importing torch."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from openstl_llmdiff.benchmarks.contest import chosen, contest
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import Call

# For each case, our program and the imports that it is compared with.
PROGRAMS = {
    "llmdiff --help": ("from openstl_llmdiff.cli import main; main(['--help'])", "import torch"),
    "forecasting": ("from openstl_llmdiff import load", "import torch"),
    "training": ("import openstl_llmdiff.engine", "import torch; from mmengine.runner import Runner"),
}


def run(options: Options) -> Iterator[list[Result]]:
    """Time each case in a fresh process."""
    on_cpu = replace(options, device=torch.device("cpu"))
    for case in chosen(PROGRAMS, options):
        ours, imports = PROGRAMS[case]
        yield contest("Start-up", case, {OURS: _process(ours), "imports": _process(imports)}, on_cpu)


def _process(program: str) -> Call:
    return partial(subprocess.run, [sys.executable, "-c", program], check=True, capture_output=True)

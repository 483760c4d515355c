"""The machine code that the shipped configs would run on an A100 (sm_80) and an H100 (sm_90)."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # the least that one block can have on any card from sm_80 on
PRODUCTS = {"cuboid_forward", "cuboid_backward", "linear_gelu_forward"}
REDUCTIONS = {"group_norm_moments", "group_norm_gradient_sums"}  # which write only partial sums
ON_TABLES = {"group_norm_statistics", "group_norm_gradient_totals"}  # which see only those sums
KERNELS = PRODUCTS | REDUCTIONS | ON_TABLES | {"gelu_dropout_pass"}
KERNELS |= {
    f"{name}_{way}" for name in ("group_norm", "layer_norm", "modulate") for way in ("forward", "backward")
}


def compiled(architecture, job, *arguments):
    """A report on each launch of one of the offline compiler's jobs."""
    program = Path(__file__).with_name("offline_compiler.py")
    command = [sys.executable, program, str(architecture), job, *arguments]
    return json.loads(subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"}))


def faults(report):
    kernel = report["kernel"]
    checks = {
        "no tensor-core instruction": kernel in PRODUCTS and report["tensor_core"] == 0,
        "no 16-byte loads": kernel not in ON_TABLES and report["wide_loads"] == 0,
        "no 16-byte stores": kernel not in ON_TABLES | REDUCTIONS and report["wide_stores"] == 0,
        "loads of single elements": kernel.startswith("cuboid") and report["half_loads"] > 0,
        "register spills": report["spilled"] > 0,
        "atomics": report["atomics"] > 0,
        "too much shared memory": report["shared"] > SHARED_MEMORY,
    }
    return [f"{kernel}: {fault}" for fault, found in checks.items() if found]


@pytest.mark.parametrize("architecture", [80, pytest.param(90, marks=pytest.mark.slow)])
def test_every_kernel_compiles_to_good_code_and_once_for_all_batch_sizes(architecture):
    reports = compiled(architecture, "one_of_each", "2", "161")
    assert {report["kernel"] for report in reports} == KERNELS
    assert [fault for report in reports for fault in faults(report)] == []
    half = len(reports) // 2
    assert reports[:half] == reports[half:]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_shipped_specialisation_compiles_to_good_code(architecture):
    """LLMDIFF_COMPILE_CONFIGS can name more folders of configs, at several minutes each."""
    folders = os.environ.get("LLMDIFF_COMPILE_CONFIGS", "sevir").split()
    reports = compiled(architecture, "configs", *(f"{folder}/*.py" for folder in folders))
    assert {report["kernel"] for report in reports} == KERNELS
    assert {fault for report in reports for fault in faults(report)} == set()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_self_check_compiles_and_covers_every_kernel(architecture):
    assert {report["kernel"] for report in compiled(architecture, "self_check_cases")} == KERNELS


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_largest_tiles_fit_in_shared_memory(architecture):
    assert max(report["shared"] for report in compiled(architecture, "largest_tiles")) <= SHARED_MEMORY

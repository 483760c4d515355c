"""The package beside mmengine and other plugins. The order of imports matters, so programs run afresh."""

import pkgutil
import subprocess
import sys

import pytest

from openstl_llmdiff import registry

LAZY = [value for value in vars(registry).values() if isinstance(value, registry.LazyRegistry)]
THEIRS = """
from mmengine.registry import DATASETS
class Theirs: pass
DATASETS.register_module("SEVIRDataset", module=Theirs)
"""
OURS = "import openstl_llmdiff\n"


def output_of(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("ours", LAZY, ids=lambda ours: ours.name)
def test_the_root_registry_serves_each_type_with_and_without_its_scope(ours):
    for name, place in ours.types.items():
        found = ours.parent.get(name)
        assert found is pkgutil.resolve_name(f"openstl_llmdiff.{place}")
        assert ours.parent.get(f"openstl_llmdiff.{name}") is ours.parent.get(f"mmengine.{name}") is found


@pytest.mark.parametrize("start", [THEIRS + OURS, OURS + THEIRS], ids=["theirs first", "ours first"])
def test_another_packages_name_wins_in_the_root_and_ours_in_our_scope(start):
    program = """
import sys, types
sys.modules["openstl_llmdiff.data.sevir"] = types.SimpleNamespace(SEVIRDataset="ours")  # spares torch
ours = openstl_llmdiff.registry.DATASETS
print(DATASETS.get("SEVIRDataset").__name__, DATASETS.get("openstl_llmdiff.SEVIRDataset"))
print(ours.find("SEVIRDataset"), ours.find("mmengine.SEVIRDataset").__name__)
"""
    assert output_of(start + program).split() == ["Theirs", "ours", "ours", "Theirs"]


def test_a_dotted_name_is_not_imported():
    assert registry.MODELS.find("this.s") is None
    assert "this" not in sys.modules


def test_every_commands_help_comes_without_torch():
    program = """
import contextlib, io, sys
from openstl_llmdiff.cli import _COMMANDS, main
for command in [], *([name] for name in _COMMANDS):
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main([*command, "--help"])
    if {"torch", "cv2", "xarray", "matplotlib"} & set(sys.modules):
        sys.exit(print(command))
"""
    assert output_of(program) == ""

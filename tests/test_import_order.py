"""Imports go one way. This reads the source, so it also sees imports inside functions."""

import ast
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import from its own layer, if that makes no cycle, and from those below.
LAYERS = [
    {"cli"},
    {"benchmarks", "integrations"},
    {"__init__"},
    {"engine", "hindcast"},
    {"inference", "reporting"},
    {"checkpoints"},
    {"methods"},
    {"data", "evaluation", "products"},
    {"models", "motion", "radar"},
    {"core"},
    {"registry"},
    {"llmdiff_kernels"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def part_of(module):
    """The package or module below openstl_llmdiff, or else the library."""
    library, part, *_ = [*module.split("."), "__init__"]
    if library != "openstl_llmdiff":
        return library
    return part if any((ROOT / library / name).exists() for name in (part, f"{part}.py")) else "__init__"


def imports():
    """Each import of the source: its place, the part that has it, and the part that it names."""
    for folder in ROOT / "openstl_llmdiff", ROOT / "kernels" / "llmdiff_kernels":
        for path in sorted(folder.rglob("*.py")):
            module = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                    names = [f"{base}.{alias.name}" for alias in node.names]
                else:
                    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                for name in names:
                    yield f"{path.relative_to(ROOT)}:{node.lineno}", part_of(module), part_of(name)


IMPORTS = list(imports())


def test_every_part_has_a_layer():
    assert {part for _place, part, _target in IMPORTS} <= DEPTH.keys()


def test_no_part_imports_from_above_or_in_a_circle():
    ours = [(place, part, target) for place, part, target in IMPORTS if target in DEPTH and target != part]
    assert [(place, target) for place, part, target in ours if DEPTH[target] < DEPTH[part]] == []
    graph = defaultdict(set)
    for _place, part, target in ours:
        graph[part].add(target)
    TopologicalSorter(graph).prepare()


def test_networks_know_nothing_of_mmengine_and_kernels_need_only_torch_and_triton():
    def libraries(owner):
        return {target for _place, part, target in IMPORTS if part == owner} - sys.stdlib_module_names

    assert "mmengine" not in libraries("models")
    assert libraries("llmdiff_kernels") == {"llmdiff_kernels", "torch", "triton"}

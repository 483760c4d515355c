"""The reference Earthformer, which tests and benchmarks compare with."""

import importlib
import importlib.util
import sys
from types import ModuleType

from openstl_llmdiff.errors import InputError


def reference_module(name: str) -> ModuleType:
    """Imports a module of the `earthformer` package, such as "cuboid_transformer.cuboid_transformer"."""
    if "earthformer" not in sys.modules:
        spec = importlib.util.find_spec("earthformer")
        if spec is None:
            raise InputError(
                "The reference Earthformer is not installed. Run: pip install --no-deps earthformer==0.2.1"
            )
        # Its __init__ imports pkg_resources, which current setuptools lacks, so it is never executed.
        sys.modules["earthformer"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"earthformer.{name}")

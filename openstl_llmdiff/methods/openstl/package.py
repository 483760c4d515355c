"""What using OpenSTL takes: the package, which is never a dependency, and frames that fit its networks."""

import importlib
from typing import Any, Literal

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.shape import Shape


def import_openstl(part: Literal["methods", "models"]) -> Any:
    """Import `openstl.methods` or `openstl.models`.

    Raises:
        ConfigError: Says whether OpenSTL is absent, or one of its requirements is.
    """
    try:
        return importlib.import_module(f"openstl.{part}")
    except ImportError as error:
        if (error.name or "").partition(".")[0] == "openstl":
            raise ConfigError(
                "OpenSTL is not installed (PyPI's openstl is another project): run `git clone -b "
                "OpenSTL-Lightning https://github.com/chengtan9907/OpenSTL`, and install it as "
                "docs/openstl.md describes."
            ) from error
        raise ConfigError(
            f"OpenSTL is installed but cannot be imported ({error}): install its requirements with "
            "timm==0.9.16, as docs/openstl.md describes."
        ) from error


def require_divisible(shape: Shape, stride: int) -> None:
    """Raise `ConfigError` unless `stride` divides the height and the width."""
    if shape.height % stride or shape.width % stride:
        raise ConfigError(
            f"This OpenSTL network shrinks frames by {stride}, which does not divide "
            f"{shape.height} x {shape.width} pixels: choose a size or a network that fits."
        )

"""The networks as registered types, built from plain config values."""

from typing import Any

from mmengine.registry import MODELS

from openstl_llmdiff.methods.pretrained import read_llama_layer
from openstl_llmdiff.models import Denoiser, Earthformer, Levels, Shape, Stem
from openstl_llmdiff.settings import Settings, section

_PARTS: dict[str, Any] = {"shape": Shape, "stem": Stem, "levels": Levels, "llama": read_llama_layer}


def _with_parts(settings: Settings) -> dict[str, Any]:
    options = dict(settings)
    for name, make in _PARTS.items():
        if options.get(name) is not None:
            with section(name):
                options[name] = make(**options[name])
    return options


@MODELS.register_module("Earthformer")
def earthformer(**settings: Any) -> Earthformer:
    return Earthformer(**_with_parts(settings))


@MODELS.register_module("CuboidDenoiser")
def cuboid_denoiser(**settings: Any) -> Denoiser:
    return Denoiser(**_with_parts(settings))

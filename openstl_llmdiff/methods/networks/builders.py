"""The networks as registered types, built from plain config values."""

from typing import Any

from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.networks.llama_layers import read_llama_layer
from openstl_llmdiff.models import Denoiser, Earthformer, Levels, LlamaLayer, Rainformer, Stem, UNet


def _llama(source: str, layer: int, shuffled: bool = False) -> LlamaLayer:
    found = read_llama_layer(source, layer)
    return found.shuffled() if shuffled else found


_PARTS: dict[str, Any] = {"shape": Shape, "stem": Stem, "levels": Levels, "llama": _llama}


def _with_parts(settings: Settings) -> dict[str, Any]:
    options = dict(settings)
    for name, make in _PARTS.items():
        if options.get(name) is not None:
            with section(name):
                options[name] = make(**options[name])
    return options


def earthformer(shape: Settings, **settings: Any) -> Earthformer:
    return Earthformer(**_with_parts({"shape": shape, **settings}))


def cuboid_denoiser(**settings: Any) -> Denoiser:
    return Denoiser(**_with_parts(settings))


def unet(shape: Settings, **settings: Any) -> UNet:
    return UNet(Shape(**shape), **settings)


def rainformer(shape: Settings, **settings: Any) -> Rainformer:
    return Rainformer(Shape(**shape), **settings)

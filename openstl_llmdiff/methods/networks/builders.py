"""Networks from the plain values of a config, and back."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import wraps
from typing import Any

from torch import Tensor, nn

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.networks.llama_layers import read_llama_layer
from openstl_llmdiff.models import Denoiser, Earthformer, Levels, LlamaLayer, Rainformer, Stem, UNet
from openstl_llmdiff.registry import MODELS


def _llama(source: str, layer: int, shuffled: bool = False) -> LlamaLayer:
    found = read_llama_layer(source, layer)
    return found.shuffled() if shuffled else found


_SECTIONS: dict[str, Callable[..., Any]] = {"shape": Shape, "stem": Stem, "levels": Levels, "llama": _llama}
# A method gives the first three to its network, and a checkpoint knows a LLaMA layer by its hash.
_NOT_CONSTANTS = ("shape", "condition_fields", "output_fields", "llama")


def _taking_sections(network_type: type[nn.Module]) -> Callable[..., nn.Module]:
    """A constructor with the signature of `network_type`, which takes dicts in place of its dataclasses."""

    @wraps(network_type, updated=())
    def construct(**settings: Any) -> nn.Module:
        for name, section_type in _SECTIONS.items():
            if settings.get(name) is not None:
                with section(name):
                    settings[name] = section_type(**settings[name])
        return network_type(**settings)

    return construct


cuboid_denoiser = _taking_sections(Denoiser)
earthformer = _taking_sections(Earthformer)
rainformer = _taking_sections(Rainformer)
unet = _taking_sections(UNet)


def build_network(settings: Settings, shape: Settings) -> nn.Module:
    """Build a method's `network`.

    Args:
        settings: The name of a registered module under "type", and its arguments.
        shape: Given to the module if its constructor takes a `shape`.

    Raises:
        ConfigError: The type is not a registered module, or refuses its arguments.
    """
    given: dict[str, Any] = {}
    with section("network"):
        constructor = MODELS.find(dict(settings).get("type"))
        if constructor is not None and _takes_shape(constructor):
            given["shape"] = shape
    network = build(MODELS, settings, "network", **given)
    if not isinstance(network, nn.Module):
        raise ConfigError(f"network.type is {settings['type']!r}, which is not a torch.nn.Module.")
    return network


def _takes_shape(constructor: Any) -> bool:
    """Whether the constructor names `shape`, or hands its keywords on to a base class that does."""
    for ancestor in inspect.getmro(constructor) if inspect.isclass(constructor) else [constructor]:
        parameters = inspect.signature(ancestor).parameters
        if "shape" in parameters:
            return True
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return False


def network_constants(settings: Settings) -> dict[str, Any]:
    """The numbers and sections that a network is built with, whether `settings` or a default gives them."""
    constants = {}
    for name, parameter in inspect.signature(MODELS.find(settings["type"])).parameters.items():
        if name in _NOT_CONSTANTS:
            continue
        value = settings.get(name, parameter.default)
        if isinstance(parameter.default, Stem | Levels) and isinstance(value, Mapping):
            value = type(parameter.default)(**value)
        if isinstance(value, Stem | Levels):
            constants[name] = asdict(value)
        elif _is_numeric(value):
            constants[name] = value
    return constants


def _is_numeric(value: Any) -> bool:
    """Whether this is a plain number, or a plain list of them. Other defaults may be objects or paths."""
    if type(value) in (list, tuple):
        return all(map(_is_numeric, value))
    return type(value) in (bool, int, float)


def run_network(network: nn.Module, inputs: Tensor, leads: int) -> Tensor:
    """Run a network from (B, T, C, H, W) to (B, `leads`, C, H, W).

    Raises:
        ConfigError: It returns anything else.
    """
    frames = network(inputs)
    wanted = (len(inputs), leads, *inputs.shape[2:])
    if not isinstance(frames, Tensor) or frames.shape != wanted:
        found = f"the shape {tuple(frames.shape)}" if isinstance(frames, Tensor) else "no tensor"
        raise ConfigError(
            f"{type(network).__name__} returns {found}, where model.shape calls for {wanted}: "
            "make the network and model.shape agree."
        )
    return frames

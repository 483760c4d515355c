"""Turning sections of a config into objects, with a fault named by its place in the config."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from traceback import walk_tb
from typing import Any, NamedTuple

from openstl_llmdiff.core.errors import ConfigError, InputError
from openstl_llmdiff.registry import LazyRegistry

Settings = Mapping[str, Any]
"""A config, or one of its sections."""

_BUILDERS = (__name__, "mmengine.registry.build_functions")
_OUR_STACK = ("openstl_llmdiff", "mmengine", "torch", *sys.stdlib_module_names)


@contextmanager
def section(name: str) -> Iterator[None]:
    """Around a constructor that is given the config's section `name`: what it refuses is the config's fault.

    An error from inside a type that a user registered keeps its traceback, as it may be a bug there.

    Raises:
        ConfigError: In place of the constructor's own error.
    """
    try:
        yield
    except InputError:
        raise
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        if _raised_in_users_type(error):
            raise
        first_line = str(error).strip("'\"").partition("\n")[0]
        cause = first_line.partition(". ")[0].replace(".__init__()", "").rstrip(".")
        raise ConfigError(f"The config's {name} cannot be used: {cause}.") from error


def _raised_in_users_type(error: Exception) -> bool:
    """Whether the error's traceback goes from a registry's builder into another package's constructor."""
    modules = [frame.f_globals.get("__name__", "") for frame, _line in walk_tb(error.__traceback__)]
    return any(
        caller in _BUILDERS and called.partition(".")[0] not in _OUR_STACK
        for caller, called in pairwise(modules)
    )


def build(registry: LazyRegistry, settings: Settings, name: str, **given: Any) -> Any:
    """Build a registered type. Unlike `Registry.build`, this never imports what a config names.

    Args:
        registry: Where the type is looked up.
        settings: The type's name under "type", and its arguments.
        name: The place of `settings` in the config, for messages.
        **given: Further arguments, which the config does not hold.

    Raises:
        ConfigError: The type is not registered, or refuses its arguments.
    """
    with section(name):
        options = dict(settings)
        kind = options.pop("type", None)
        constructor = registry.find(kind)
        if constructor is None:
            raise ConfigError(f"{name}.type is {kind!r}, which is not registered.")
        return constructor(**given, **options)


def llama_sections(model: Settings) -> Iterator[dict[str, Any]]:
    for key, value in model.items():
        if isinstance(value, dict):
            yield from [value] if key == "llama" else llama_sections(value)


class Difference(NamedTuple):
    key: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return f"its {self.key} is {self.theirs!r}, and the config's is {self.ours!r}"


def first_difference(ours: Any, theirs: Any, ignored: Collection[str], name: str = "") -> Difference | None:
    """The first value in which a stored config differs from ours, apart from `ignored` keys."""
    if isinstance(ours, list) and isinstance(theirs, list) and ours and isinstance(ours[0], Mapping):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return None if ours == theirs else Difference(name, ours, theirs)
    keys = [key for key in {"type": None, **ours, **theirs} if key not in ignored]
    found = (first_difference(ours.get(k), theirs.get(k), ignored, f"{name}.{k}".lstrip(".")) for k in keys)
    return next(filter(None, found), None)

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
        first_line = str(error.args[0] if error.args else error).partition("\n")[0]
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
    """Each `llama` section of a model's settings, at any depth. Changing one changes `model`."""
    for key, value in model.items():
        if isinstance(value, dict):
            yield from [value] if key == "llama" else llama_sections(value)


class Difference(NamedTuple):
    """A full dotted key, with its value in our config and in a stored one."""

    key: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return f"its {self.key} is {self.theirs!r}, and the config's is {self.ours!r}"


def first_difference(ours: Any, theirs: Any, ignored: Collection[str], name: str = "") -> Difference | None:
    """Find the first value in which a stored config differs from ours. Lists and tuples are alike.

    Args:
        ours: A config, or the value under `name` in one.
        theirs: The same of the stored config.
        ignored: Full dotted keys, such as "model.sampling". Each exempts all that lies below it.
        name: The full dotted key of the two values.
    """
    if name in ignored:
        return None
    if _are_lists_of_sections(ours, theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return None if _as_lists(ours) == _as_lists(theirs) else Difference(name, ours, theirs)
    # The type comes first, as it explains every other difference.
    for key in {"type": None, **ours, **theirs}:
        full_key = f"{name}.{key}" if name else str(key)
        if difference := first_difference(ours.get(key), theirs.get(key), ignored, full_key):
            return difference
    return None


def _are_lists_of_sections(ours: Any, theirs: Any) -> bool:
    both_lists = isinstance(ours, list) and isinstance(theirs, list)
    return both_lists and any(isinstance(item, Mapping) for item in ours)


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value

"""Turning sections of a config into objects, with a fault named by its place in the config."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from openstl_llmdiff.core.errors import ConfigError, InputError
from openstl_llmdiff.registry import LazyRegistry

Settings = Mapping[str, Any]


@contextmanager
def section(name: str) -> Iterator[None]:
    """Around a constructor that is given the config's `name`: what it refuses is the config's fault."""
    try:
        yield
    except InputError:
        raise
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        cause = str(error).strip("'\"").partition("\n")[0].partition(". ")[0].replace(".__init__()", "")
        raise ConfigError(f"The config's {name} cannot be used: {cause.rstrip('.')}.") from error


def build(registry: LazyRegistry, settings: Settings, name: str, **given: Any) -> Any:
    """Build a registered type. Unlike `Registry.build`, this never imports what a config names."""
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

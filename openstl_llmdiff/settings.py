"""Turning sections of a config into objects, with a fault named by its place in the config."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from mmengine.registry import Registry

from openstl_llmdiff.errors import ConfigError, InputError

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


def build(registry: Registry, settings: Settings, name: str, **given: Any) -> Any:
    """Build a registered type. Unlike `Registry.build`, this never imports what a config names."""
    with section(name):
        options = dict(settings)
        kind = options.pop("type", None)
        require_choice(f"{name}.type", kind, registry.module_dict)
        return registry.module_dict[kind](**given, **options)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = f": choose from {', '.join(choices)}" if len(choices) < 6 else ", which is not registered"
        raise ConfigError(f"{name} is {value!r}{listed}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")

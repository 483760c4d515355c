"""Turning sections of a config into objects, with a fault named by its place in the config."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmengine.registry import Registry

from openstl_llmdiff.checks import require_choice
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

"""Checks on single values of a config or a call. Each refuses a value by its name."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from openstl_llmdiff.core.errors import ConfigError


def is_positive_number(value: object) -> bool:
    """Whether `value` is a finite number above 0. True is not one."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise a `ConfigError` about `name` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} is {value!r}: choose from {', '.join(choices)}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Raise a `ConfigError` about `name` unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_share(name: str, value: object) -> None:
    """Raise a `ConfigError` about `name` unless 0 <= `value` < 1."""
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise ConfigError(f"{name} must be at least 0 and below 1, not {value!r}.")

"""Checks on the arguments that configs give to datasets."""

from numbers import Integral

from openstl_llmdiff.errors import ConfigError


def require_whole(minimum: int, **values: int) -> None:
    """Refuse, by its name, any value that is not a whole number of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
            raise ConfigError(f"{name} is {value!r}; give a whole number of at least {minimum}.")

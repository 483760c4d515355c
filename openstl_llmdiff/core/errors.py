"""Faults in what a user gave us. Commands print them as one sentence, without a traceback."""


class InputError(ValueError):
    """The message names the thing, the cause and the way out."""


class DataError(InputError):
    """Frames, a catalog or a data file cannot be used."""


class ConfigError(InputError):
    """A config value or a command's option cannot be used."""


class CheckpointError(InputError):
    """Stored weights cannot be read or written, or belong to another model."""

"""Faults in what a user gave us. Commands print them as one sentence, without a traceback."""


class InputError(ValueError):
    """The message names the thing, the cause and the way out."""


class DataError(InputError):
    """Frames, a catalog or a data file cannot be used."""


class ConfigError(InputError):
    """A config value or a command's option cannot be used."""


class CheckpointError(InputError):
    """Stored weights cannot be read or written, or belong to another model."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed, in Python, NumPy or PyTorch on any device."""
    # By name, so that asking does not import PyTorch. Its CPU allocator has no exception type of its own.
    is_pytorchs = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or is_pytorchs

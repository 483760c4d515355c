"""The package's version, which its build, its checkpoints and its outputs all read here."""

__version__ = "0.3.0.dev0"

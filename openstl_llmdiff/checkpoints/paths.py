"""Keeping the training machine's paths out of a checkpoint, so that it is fit to publish."""

import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path, PureWindowsPath
from typing import Any

from openstl_llmdiff.core.settings import Settings, llama_sections

# An absolute path of any system, one under the home folder, or one that begins with ./ or ../.
_CLEARLY_A_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]|file:")
# Under such a key, a relative path is one too. Elsewhere, text with a slash may be a score's name.
_KEY_OF_A_PATH = re.compile(r"(root|dir|directory|folder|path|file|filename|checkpoint|load_from)s?$", re.I)


def without_paths(config: Settings) -> dict[str, Any]:
    """A copy of a config in which each path is cut to its last name, without `work_dir`.

    In `model`, only LLaMA folders are cut: its other settings must build the model again.
    """
    stored = {key: cut_paths(value, key) for key, value in config.items() if key not in ("model", "work_dir")}
    if "model" in config:
        stored["model"] = deepcopy(config["model"])
        for llama in llama_sections(stored["model"]):
            llama["source"] = llama_name(llama["source"])
    return stored


def cut_paths(value: Any, key: object = "") -> Any:
    """A copy of the plain data under `key`, in which each path is cut to its last name."""
    if isinstance(value, Mapping):
        return {name: cut_paths(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [cut_paths(item, key) for item in value]
    if isinstance(value, Path):
        return _last_name(str(value))
    if isinstance(value, str) and value and (_CLEARLY_A_PATH.match(value) or _KEY_OF_A_PATH.search(str(key))):
        return _last_name(value)
    return value


def llama_name(source: str) -> str:
    """A hub name as it is, and a folder by its last name."""
    is_folder = _CLEARLY_A_PATH.match(source) or Path(source).is_dir()
    return _last_name(source) if is_folder else source


def _last_name(path: str) -> str:
    # Windows' rules split at both kinds of slash, and so serve a file from any system.
    return PureWindowsPath(path).name or "."

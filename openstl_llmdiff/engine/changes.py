"""The settings in which a config may differ from a checkpoint's, and still describe the same run."""

from enum import IntEnum

from openstl_llmdiff.checkpoints.model_settings import llama_source_keys
from openstl_llmdiff.checkpoints.paths import without_paths
from openstl_llmdiff.core.settings import Difference, Settings, first_difference
from openstl_llmdiff.engine.config import DEFAULT_HOOKS, TRAINING_KEYS

_LOADERS = ("train_dataloader", "val_dataloader")
_LOADING_OPTIONS = ("batch_size", "num_workers", "persistent_workers", "pin_memory")


class Change(IntEnum):
    """How far a run may have changed. Each level includes those before it."""

    NONE = 0
    """Only in what leaves the weights alone, such as loader workers and logging."""
    MOVED = 1
    """Resumed on another machine, where the data and the LLaMA layer are known by their hashes."""
    ADJUSTED = 2
    """The stage in progress goes on with another length, rate or choice of the best weights."""


def first_change(config: Settings, stored: Settings, allowed: Change) -> Difference | None:
    """The first setting in which a stage's `config` differs from a `stored` one by more than is `allowed`."""
    ours, theirs = _compared_sections(without_paths(config)), _compared_sections(stored)
    return first_difference(ours, theirs, _exempt_keys(config, allowed))


def best_weights_hooks(config: Settings) -> dict[str, Settings]:
    """The settings of a stage's `BestWeightsHook`s, under keys such as "custom_hooks.1"."""
    hooks = enumerate(config.get("custom_hooks") or [])
    return {f"custom_hooks.{index}": hook for index, hook in hooks if hook.get("type") == "BestWeightsHook"}


def _compared_sections(config: Settings) -> Settings:
    sections = {key: config.get(key) for key in ("model", *TRAINING_KEYS)}
    return {**sections, "default_hooks": config.get("default_hooks") or {}}


def _exempt_keys(config: Settings, allowed: Change) -> list[str]:
    """Full paths, since a user's network or dataset may have a `source` or an `lr` of its own."""
    keys = ["model.attention", "model.sampling"]
    keys += [f"{loader}.{option}" for loader in _LOADERS for option in _LOADING_OPTIONS]
    keys += [f"default_hooks.{name}" for name in DEFAULT_HOOKS if name != "param_scheduler"]
    if allowed >= Change.MOVED:
        keys += ["model.precision", *llama_source_keys(config["model"])]
        keys += [f"{loader}.dataset.root" for loader in _LOADERS]
    if allowed >= Change.ADJUSTED:
        keys += ["train_cfg.max_epochs", "train_cfg.max_iters", "train_cfg.val_interval"]
        keys += ["optim_wrapper.optimizer.lr"]
        for hook in best_weights_hooks(config):
            keys += [f"{hook}.score", f"{hook}.rule", f"{hook}.patience"]
    return keys

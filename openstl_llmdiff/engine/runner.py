"""mmengine's Runner for training and testing: our types first, any device, and a short log."""

import copy
import logging
import multiprocessing
import tempfile
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_distributed
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import BaseLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from openstl_llmdiff import registry
from openstl_llmdiff.core.devices import unusable_gpu
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.engine.config import DEFAULT_HOOKS
from openstl_llmdiff.engine.hooks.progress import ProgressHook
from openstl_llmdiff.engine.signals import shield_workers
from openstl_llmdiff.engine.validation import score_batches
from openstl_llmdiff.methods.base import BaseMethod

_SECTIONS_AND_REGISTRIES = (
    ("train_cfg", registry.LOOPS),
    ("val_cfg", registry.LOOPS),
    ("test_cfg", registry.LOOPS),
    ("optim_wrapper", registry.OPTIMIZERS),
    ("optim_wrapper", registry.OPTIM_WRAPPER_CONSTRUCTORS),
    ("param_scheduler", registry.PARAM_SCHEDULERS),
    ("val_evaluator", registry.METRICS),
    ("test_evaluator", registry.METRICS),
    ("custom_hooks", registry.HOOKS),
)
_ROOT_SCOPE = "mmengine"


class NowcastRunner(Runner):
    """Runs a method with some sections of a config.

    Args:
        method: What is trained or tested.
        config: The whole config.
        sections: Arguments of mmengine's `Runner`. A loader's `dataset` is built already.
        label: What the log's lines start with.

    Raises:
        ConfigError: A section or the work directory cannot be used.
    """

    def __init__(self, method: BaseMethod, config: Settings, sections: Settings, label: str) -> None:
        self.method = method
        self.config = config
        self.label = label
        self.trains = "train_cfg" in sections
        arguments = {
            "visualizer": copy.deepcopy(config.get("visualizer")),
            "default_hooks": _default_hooks(config.get("default_hooks") or {}),
            **sections,
        }
        for name, types in _SECTIONS_AND_REGISTRIES:
            arguments[name] = _with_our_types(arguments.get(name), types)
        _require_writable(Path(config["work_dir"]))
        with section("settings"):
            super().__init__(
                method,
                config["work_dir"],
                launcher="pytorch" if is_distributed() else "none",
                default_scope=_scope_of_other_types(config),
                # mmengine would force fork on the whole process.
                env_cfg={"mp_cfg": {"mp_start_method": multiprocessing.get_start_method()}},
                experiment_name=uuid.uuid4().hex,  # mmengine shares loggers among runs of one name
                **arguments,
            )
        self.logger.setLevel(logging.INFO)
        self.register_hook(ProgressHook(label))
        self.logger.info(f"{label}: {method.describe()}")
        if gpu_fault := unusable_gpu():
            self.logger.warning(f"{gpu_fault}.")

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """The usual logger, kept quiet until the two pages of its start-up are over."""
        logger = super().build_logger(*args, **kwargs)
        logger.setLevel(logging.WARNING)
        return logger

    def _log_env(self, env_cfg: Settings) -> None:
        """Skipped: it starts compilers to ask for their versions, and has no public switch."""

    def dump_config(self) -> None:
        """Skipped: checkpoints hold the config, and the dump could replace a user's file of that name."""

    def wrap_model(self, model_wrapper_cfg: None, model: BaseMethod) -> nn.Module:
        """Move the model to this process's device and, to train among several processes, wrap it in DDP."""
        model.to(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
        if self.config.get("compile"):
            model.compile_networks()
        if not (self.distributed and self.trains):
            return model
        # PyTorch 2.13 renames broadcast_buffers, and 2.11 and 2.12 know no other name.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            # Nothing reads the encoder's last update of the global vectors, so its weights get no gradient.
            return MMDistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)

    @staticmethod
    def build_dataloader(dataloader: Settings, seed: int | None = None, **_: Any) -> DataLoader:
        """A validation or test loader. It does not pad, and needs no `sampler` in the config."""
        dataset = dataloader["dataset"]
        dataset.metainfo = getattr(dataset, "metainfo", {})  # or mmengine warns
        sampler = {"type": "DefaultSampler", "shuffle": False, "round_up": False}
        return shield_workers(Runner.build_dataloader({"sampler": sampler, **dataloader}, seed))

    def try_metrics(self, loop: BaseLoop) -> dict[str, float]:
        """Score one sample of a validation or test loop, so that a fault in its metrics shows at once."""
        loader = loop.dataloader
        batch = loader.collate_fn([loader.dataset[0]])
        with torch.compiler.set_stance("force_eager"):  # compiling for this one batch would take minutes
            return score_batches(self.method, loop.evaluator, [batch], samples=self.world_size)


def _require_writable(work_dir: Path) -> None:
    try:
        work_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=work_dir).close()
    except OSError as error:
        raise ConfigError(f"The work directory {work_dir} cannot be used ({error}).") from error


def _default_hooks(given: Settings) -> dict[str, Any]:
    """Of mmengine's default hooks we need only the one that steps schedulers. A config may add others."""
    wanted: dict[str, Any] = {"param_scheduler": {}}
    if given.get("logger") is not None:
        wanted |= {"runtime_info": {}, "timer": {}}  # they gather what it prints
    hooks: dict[str, Any] = dict.fromkeys(DEFAULT_HOOKS)
    for name, settings in {**wanted, **given}.items():
        if settings is not None:
            with section(f"default_hooks.{name}"):
                hook = {"type": DEFAULT_HOOKS.get(name), **settings}
            hook_class = registry.HOOKS.find(hook["type"])
            if hook_class is None:
                raise ConfigError(f"default_hooks.{name}.type is {hook['type']!r}, which is not registered.")
            hooks[name] = {**hook, "type": hook_class}
    return hooks


def _with_our_types(settings: Any, types: registry.LazyRegistry) -> Any:
    """A copy of a section with our classes in place of their names, which other packages may also use."""
    if isinstance(settings, list | tuple):
        return [_with_our_types(item, types) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    resolved = {key: _with_our_types(value, types) for key, value in settings.items()}
    for key in "type", "constructor":
        name = settings.get(key)
        is_ours = isinstance(name, str) and (name in types.types or name in types.module_dict)
        if is_ours and "_scope_" not in settings:
            resolved[key] = types.find(name)
    return resolved


def _scope_of_other_types(config: Settings) -> str:
    """The scope in which mmengine looks for the types that are not ours."""
    scope = config.get("default_scope") or registry.SCOPE
    if scope in (registry.SCOPE, _ROOT_SCOPE):
        return _ROOT_SCOPE
    # mmengine would import a scope that it does not know.
    registries = [registry.MODELS, *(types for _, types in _SECTIONS_AND_REGISTRIES)]
    if not any(scope in types.parent.children for types in registries):
        raise ConfigError(
            f"default_scope is {scope!r}, which is not registered: name its package in custom_imports."
        )
    return scope

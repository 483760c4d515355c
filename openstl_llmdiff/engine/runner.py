"""mmengine's Runner for one stage: safe checkpoints, exact resuming, any device, and a short log."""

import copy
import logging
import multiprocessing
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_distributed, is_main_process
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.checkpoints.state import load_strictly, load_weights, weights_of
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.settings import Difference, Settings, build, section
from openstl_llmdiff.engine.loop import UpdateLoop
from openstl_llmdiff.engine.progress import ProgressHook
from openstl_llmdiff.engine.signals import shield_workers
from openstl_llmdiff.engine.stages import adjustment
from openstl_llmdiff.methods import Method
from openstl_llmdiff.registry import DATASETS

_UNUSED_HOOKS = dict.fromkeys(("runtime_info", "timer", "sampler_seed", "logger", "checkpoint"))


class NowcastRunner(Runner):
    """Runs `model` with the named `sections` of a config. `config` is what its checkpoints record."""

    optim_wrapper: Any
    param_schedulers: Any

    def __init__(self, model: Method, config: Settings, sections: Settings, label: str) -> None:
        self.method = model
        self.config = config
        self.label = label
        self.partial_training = False  # of this stage's data, or of any weights that it starts from
        visualizer = copy.deepcopy(config.get("visualizer"))
        if visualizer is None and "train_cfg" in sections:
            # One folder a stage, whatever the start time, so that a resumed run continues its curves.
            curves = Path(config["work_dir"]).absolute() / "tensorboard" / label.lower().replace(" ", "")
            backends = [
                {"type": "LocalVisBackend"},
                {"type": "TensorboardVisBackend", "save_dir": str(curves)},
            ]
            visualizer = {"type": "Visualizer", "vis_backends": backends}
        try:
            with section("settings"):
                super().__init__(
                    model,
                    config["work_dir"],
                    launcher="pytorch" if is_distributed() else "none",
                    default_hooks=_UNUSED_HOOKS,
                    # mmengine would force fork on the whole process.
                    env_cfg={"mp_cfg": {"mp_start_method": multiprocessing.get_start_method()}},
                    visualizer=visualizer,
                    experiment_name=uuid.uuid4().hex,  # mmengine shares loggers among runs of one name
                    **copy.deepcopy(dict(sections)),
                )
        except OSError as error:
            raise ConfigError(f"The work directory {config['work_dir']} cannot be used ({error}).") from error
        self.logger.setLevel(logging.INFO)
        self.register_hook(ProgressHook(label))
        self.logger.info(f"{label}: {model.describe()}")

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        logger.setLevel(logging.WARNING)  # until the start-up's two pages are over
        return logger

    def _log_env(self, env_cfg: Settings) -> None:
        """Skipped: it starts compilers to ask for their versions."""

    def dump_config(self) -> None:
        """Skipped: checkpoints hold the config, and the dump could replace a user's file of that name."""

    def wrap_model(self, model_wrapper_cfg: None, model: Method) -> nn.Module:
        model.to(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
        if self.config.get("compile"):
            model.compile_networks()
        if not self.distributed or self._train_loop is None:
            return model
        # PyTorch 2.13 renames broadcast_buffers, and earlier releases know no other name.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            # Nothing reads the encoder's last update of the global vectors, so its weights get no gradient.
            return MMDistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)

    @staticmethod
    def build_dataloader(dataloader: Settings, seed: int | None = None, **_: Any) -> DataLoader:
        """A validation or test loader. It does not pad, and needs no `sampler` in the config."""
        dataset = build(DATASETS, dataloader["dataset"], "dataset")
        dataset.metainfo = getattr(dataset, "metainfo", {})  # or mmengine warns
        sampler = {"type": "DefaultSampler", "shuffle": False, "round_up": False}
        return shield_workers(
            Runner.build_dataloader({"sampler": sampler, **dataloader, "dataset": dataset}, seed)
        )

    def prepare_training(self) -> None:
        """Build what `train` would build, so that a fault is named by its section before any work starts."""
        with section("train_cfg"):
            loop = self.train_loop
        if not isinstance(loop, UpdateLoop):
            raise ConfigError("train_cfg.type must be UpdateLoop, which is what can be resumed.")
        with section("optim_wrapper"):
            if "accumulative_counts" in self.optim_wrapper:
                raise ConfigError("Set train_cfg.total_batch in place of optim_wrapper.accumulative_counts.")
            self.optim_wrapper = self.build_optim_wrapper(self.optim_wrapper)
            if self.optim_wrapper.clip_grad_kwargs:
                self.optim_wrapper.clip_func([], **self.optim_wrapper.clip_grad_kwargs)
        if self.param_schedulers is not None:
            with section("param_scheduler"):
                self.param_schedulers = self.build_param_scheduler(self.param_schedulers)
        with section("validation"):
            validation = self.val_loop
        for dataset in (
            loop.dataloader.dataset.dataset,
            *([validation.dataloader.dataset] if validation else []),
        ):
            self.method.scale.check(dataset)
            self.partial_training |= bool(getattr(dataset, "partial", False))
        samples = [loop.dataloader.dataset[0, 0], *([validation.dataloader.dataset[0]] if validation else [])]
        for sample in samples:
            self.method.shape.check(sample["observed"][None], sample["target"][None])

    def save_model(self, path: Path) -> None:
        if is_main_process():
            write_checkpoint(
                path, self.method, self.config, weights_of(self.method), None, self.partial_training
            )

    def save_progress(self, path: Path) -> None:
        """A checkpoint of the best weights so far, with all that it takes to go on."""
        if not is_main_process():
            return
        loop, weights = self.train_loop, weights_of(self.method)
        training = {
            "iter": loop.iter,
            "stopped": loop.stop_training,
            "finished": loop.ended,
            "validation_due": loop.validation_due,
            "samples": loop.plan.samples,
            "weights": weights,
            "optimiser": self.optim_wrapper.state_dict()["state"],
        }
        self.call_hook("before_save_checkpoint", checkpoint=training)
        best = training.get("best", {}).get("weights")
        write_checkpoint(path, self.method, self.config, best or weights, training, self.partial_training)

    def restore_progress(self, checkpoint: Settings, path: Path) -> None:
        if "training" not in checkpoint:
            raise CheckpointError(f"{path} holds weights alone, so training cannot go on from it.")
        training, loop = checkpoint["training"], self.train_loop
        if training["samples"] != loop.plan.samples:
            raise ConfigError(
                f"{path} was trained on {training['samples']} samples, and the data now has "
                f"{loop.plan.samples}: resume with the same data, or train in another --work-dir."
            )
        self.partial_training |= checkpoint["partial_training"]
        load_weights(self.method, checkpoint, path)
        load_strictly(self.method, training["weights"], path)
        self.optim_wrapper.load_state_dict(
            {**self.optim_wrapper.state_dict(), "state": training["optimiser"]}
        )
        change = adjustment(self.config, checkpoint["config"])
        # Under other settings, the hooks decide anew whether an early stop holds.
        loop._iter, loop.stop_training = training["iter"], training["stopped"] and not change
        loop.validation_due = training.get("validation_due", False)
        # Replayed and not stored, so that the schedule also fits a run that has been made longer.
        with warnings.catch_warnings(action="ignore"):  # of steps without an optimiser step
            for scheduler in self.param_schedulers or []:
                for _ in range(loop.epoch if scheduler.by_epoch else loop.iter):
                    scheduler.step()
        self.call_hook("after_load_checkpoint", checkpoint=training)
        self.logger.info(f"{self.label}: resuming from {path} after update {loop.iter}.")
        if loop.ended:
            self._explain_end(path, change if training.get("finished", training["stopped"]) else None)
            if change:  # which has ended the stage, and the loop will save nothing
                self.save_progress(path)

    def _explain_end(self, path: Path, futile: Difference | None) -> None:
        """Say why a resumed stage trains no further, and refuse a change that came too late to count."""
        loop = self.train_loop
        if loop.iter >= loop.max_iters:
            end = f"has reached its length, with {loop.iter} updates"
            limit = "train_cfg.max_epochs or max_iters"
        else:
            end, limit = f"stopped early after epoch {loop.epoch}", "BestWeightsHook's patience"
        if futile:
            raise ConfigError(
                f"The stage in {path} {end}, so the change would train nothing ({futile}): "
                f"raise {limit} to go on, or give another --work-dir."
            )
        self.logger.info(f"{self.label}: {end}, so no update is left; raise {limit} to go on.")

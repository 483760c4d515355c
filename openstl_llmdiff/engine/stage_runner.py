"""The runner that trains one stage: its checks before training, and the saving and restoring of its state."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier, is_main_process

from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.checkpoints.state import load_strictly, load_weights, weights_of
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.engine.batches import Draw
from openstl_llmdiff.engine.config import TRAINING_KEYS, Stage
from openstl_llmdiff.engine.history import History, StageData
from openstl_llmdiff.engine.hooks.pictures import PictureHook
from openstl_llmdiff.engine.hooks.saving import ProgressCheckpointHook
from openstl_llmdiff.engine.hooks.time_limit import TimeLimitHook
from openstl_llmdiff.engine.hooks.weights import BestWeightsHook
from openstl_llmdiff.engine.loop import UpdateLoop
from openstl_llmdiff.engine.optimisation import NonBlockingOptimWrapper
from openstl_llmdiff.engine.runner import NowcastRunner
from openstl_llmdiff.engine.validation import score_batches
from openstl_llmdiff.methods.base import BaseMethod, Method

_CHECKPOINT_MINUTES = 15


class StageRunner(NowcastRunner):
    """Trains a stage. All is built and tried at once, so that a fault shows before any work starts.

    Args:
        method: The stage's model.
        stage: Its label and config.
        data: Its datasets.
        highest_rate: A limit on the config's learning rate, for fine-tuning.

    Attributes:
        history: What the weights have been trained on, as checkpoints record it.

    Raises:
        ConfigError: A section cannot be used, or does not suit the method.
    """

    optim_wrapper: Any
    param_schedulers: Any

    def __init__(
        self, method: BaseMethod, stage: Stage, data: StageData, highest_rate: float | None = None
    ) -> None:
        config = stage.config
        sections = {key: config[key] for key in TRAINING_KEYS if config.get(key) is not None}
        sections["randomness"] = {"seed": 0, **sections.get("randomness", {})}
        for split, dataset in data.datasets.items():
            method.check_dataset(dataset)
            sections[f"{split}_dataloader"] = {**sections[f"{split}_dataloader"], "dataset": dataset}
        if config.get("visualizer") is None:
            sections["visualizer"] = _tensorboard(stage)
        super().__init__(method, config, sections, stage.label)
        self.history = History.of(data, config)
        self.highest_rate = highest_rate
        if isinstance(method, Method):
            self.register_hook(PictureHook())
        with section("train_cfg"):
            if not isinstance(self.train_loop, UpdateLoop):
                raise ConfigError("train_cfg.type must be UpdateLoop, which is what can be resumed.")
        self._build_optimiser()
        self._try_one_sample()

    @property
    def best_weights_hooks(self) -> list[BestWeightsHook]:
        """The hooks that choose among the validated weights. A stage has one, or none."""
        return [hook for hook in self.hooks if isinstance(hook, BestWeightsHook)]

    @property
    def has_time_limit(self) -> bool:
        """Whether the clock ends the stage, as in `finetune`. It is then never resumed."""
        return any(isinstance(hook, TimeLimitHook) for hook in self.hooks)

    def _build_optimiser(self) -> None:
        with section("optim_wrapper"):
            settings = dict(self.optim_wrapper)
            if "accumulative_counts" in settings:
                raise ConfigError("Set train_cfg.total_batch in place of optim_wrapper.accumulative_counts.")
            if settings.get("type", "OptimWrapper") == "OptimWrapper":
                settings["type"] = NonBlockingOptimWrapper
            if self.highest_rate is not None and settings["optimizer"]["lr"] > self.highest_rate:
                settings["optimizer"] = {**settings["optimizer"], "lr": self.highest_rate}
                self.logger.info(f"{self.label}: fine-tuning lowers the rate to {self.highest_rate:.2e}.")
            self.optim_wrapper = self.build_optim_wrapper(settings)
            if self.optim_wrapper.clip_grad_kwargs:  # which would not be looked at before the first update
                self.optim_wrapper.clip_func([], **self.optim_wrapper.clip_grad_kwargs)
        if self.param_schedulers is not None:
            with section("param_scheduler"):
                self.param_schedulers = self.build_param_scheduler(self.param_schedulers)

    def _try_one_sample(self) -> None:
        """Compute a loss and the validation scores, which leaves the model as it is."""
        loader = self.train_dataloader
        batch = loader.collate_fn([loader.dataset[Draw(sample=0, seed=0)]])
        with self.method.evaluating(), torch.compiler.set_stance("force_eager"):
            self.method(**self.method.data_preprocessor(batch, True), mode="loss")
        with section("validation"):
            validation = self.val_loop
        if validation is not None:
            scores = self.try_metrics(validation)
            for hook in self.best_weights_hooks:
                hook.pick_score(scores)

    def keep_starting_weights(self) -> None:
        """Validate the model as it is, and keep these weights unless training beats them."""
        if self.val_loop is None or not self.best_weights_hooks:
            self.logger.warning(
                f"{self.label}: without validation and a BestWeightsHook, "
                "the result may be worse than the starting weights."
            )
            return
        loader = self.val_dataloader
        scores = score_batches(self.method, self.val_evaluator, loader, len(loader.dataset))
        for hook in self.best_weights_hooks:
            hook.keep_start(self, scores)

    def finish(self, progress: Path, result: Path) -> None:
        """Train to the stage's end, saving on the way to `progress`, and write the model to `result`."""
        minutes = self.config.get("checkpoint_minutes", _CHECKPOINT_MINUTES)
        self.register_hook(ProgressCheckpointHook(progress, minutes))
        with self.train_loop.stop_request, closing(self.visualizer):
            self.train()
            self._write(result, weights_of(self.method))
            if not self.has_time_limit:  # its work directory is about to be deleted
                self.logger.info(f"{self.label}: finished, and saved as {result}.")
            barrier()

    def save_progress(self, path: Path) -> None:
        """Write a checkpoint of the best weights so far, with all that it takes to go on."""
        loop, weights = self.train_loop, weights_of(self.method)
        training = {
            "iter": loop.iter,
            "stopped": loop.stop_training,
            "finished": loop.finished and not loop.validation_due,
            "validation_due": loop.validation_due,
            "samples": loop.length.samples,
            "highest_rate": self.highest_rate,
            "weights": weights,
            "optimiser": self.optim_wrapper.state_dict()["state"],
        }
        self.call_hook("before_save_checkpoint", checkpoint=training)
        best_weights = training.get("best", {}).get("weights")
        self._write(path, best_weights or weights, training)

    def restore_progress(self, checkpoint: Settings, path: Path) -> None:
        """Take up the state that `save_progress` wrote. Whether an early stop holds is the plan's to say."""
        training, loop = checkpoint["training"], self.train_loop
        self.history.inherit(checkpoint)
        load_weights(self.method, checkpoint, path)
        load_strictly(self.method, training["weights"], path)
        optimiser_state = {**self.optim_wrapper.state_dict(), "state": training["optimiser"]}
        self.optim_wrapper.load_state_dict(optimiser_state)
        loop.iter = training["iter"]
        loop.validation_due = training.get("validation_due", False)
        # Replayed and not stored, so that the schedule also fits a run that has been made longer.
        with warnings.catch_warnings(action="ignore"):  # of steps without an optimiser step
            for scheduler in self.param_schedulers or []:
                for _ in range(loop.epoch if scheduler.by_epoch else loop.iter):
                    scheduler.step()
        self.call_hook("after_load_checkpoint", checkpoint=training)
        self.logger.info(f"{self.label}: resuming from {path} after update {loop.iter}.")

    def _write(self, path: Path, weights: Settings, training: Settings | None = None) -> None:
        if is_main_process():
            history = self.history
            write_checkpoint(
                path, self.method, self.config, weights, training, history.partial, history.record
            )


def _tensorboard(stage: Stage) -> dict[str, Any]:
    """A visualizer with one folder a stage, whatever the time, so that a resumed run continues its curves."""
    folder = Path(stage.config["work_dir"]).absolute() / "tensorboard" / stage.label.lower().replace(" ", "")
    backends = [{"type": "LocalVisBackend"}, {"type": "TensorboardVisBackend", "save_dir": str(folder)}]
    return {"type": "Visualizer", "vis_backends": backends}

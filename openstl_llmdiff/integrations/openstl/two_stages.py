"""LLMDiff as an OpenSTL method, whose one `fit` trains stage 1 and then stage 2."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from openstl_llmdiff.checkpoints.format import read_tensors
from openstl_llmdiff.checkpoints.state import load_strictly
from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.settings import section
from openstl_llmdiff.integrations.openstl.adapter import EarthformerMethod, network_of, settings_for
from openstl_llmdiff.methods import LLMDiff, Method

_DEFAULTS: dict[str, dict[str, Any]] = {
    "denoiser": {"type": "CuboidDenoiser", "llama": {"source": "HuggingFaceTB/SmolLM2-135M", "layer": 15}},
    "diffusion": {"target": "residual", "unit": 0.25, "prediction": "v", "schedule": "cosine"},
}


class LLMDiffMethod(EarthformerMethod):
    """Each stage has an optimiser and a schedule of its own."""

    in_stage2: Tensor

    def __init__(self, **args: Any) -> None:
        super().__init__(**args)
        # Among the weights, so that a checkpoint resumes and forecasts in the stage that it is from.
        self.register_buffer("in_stage2", torch.tensor(False))

    def _build_model(self, **args: Any) -> Method:
        with section("method"):
            settings = settings_for(LLMDiff, args)
            settings |= {name: {**default, **settings.get(name, {})} for name, default in _DEFAULTS.items()}
            settings["stage1"] = {"type": "DeterministicNowcast", "network": network_of(args)}
            return LLMDiff(**settings)

    @property
    def stage(self) -> Method:
        """The method that trains and forecasts now."""
        return self.model if self.in_stage2 else self.model.stage1

    @property
    def epochs(self) -> range:
        """The epochs that `stage` trains in."""
        if self.hparams.get("stage1_ckpt"):
            return range(self.hparams.epoch)
        first = self.hparams.get("stage1_epoch")
        first = self.hparams.epoch // 2 if first is None else first
        require_count("stage1_epoch", first, least=0)
        if not 0 < first < self.hparams.epoch:
            raise ConfigError(
                f"Stage 1 would take {first} of {self.hparams.epoch} epochs, and each stage needs one: "
                "change epoch or stage1_epoch, or give a trained stage 1 as stage1_ckpt."
            )
        return range(first, self.hparams.epoch) if self.in_stage2 else range(first)

    @property
    def rate(self) -> float:
        """The peak learning rate of `stage`."""
        return self.hparams.lr if self.in_stage2 else self.hparams.get("stage1_lr") or self.hparams.lr

    def setup(self, stage: str) -> None:
        """Before a fit, take a supplied stage 1 or make ours trainable."""
        super().setup(stage)
        if stage == "fit" and not self.in_stage2:
            if supplied := self.hparams.get("stage1_ckpt"):
                self._finish_stage1(supplied)
            else:
                self._unfreeze_stage1()

    def configure_optimizers(self) -> dict[str, Any]:
        """Runs whenever a stage starts or is resumed."""
        if self.in_stage2:
            self.model.stage1.requires_grad_(False).zero_grad()
        self.stage.train()
        return super().configure_optimizers()

    def on_train_epoch_start(self) -> None:
        """Go on to stage 2 with the best stage 1, once its epochs are over."""
        if not self.in_stage2 and self.current_epoch >= self.epochs.stop:
            self._finish_stage1(getattr(self.trainer.checkpoint_callback, "best_model_path", ""))
            self.trainer.strategy.setup_optimizers(self.trainer)
            for callback in self.trainer.checkpoint_callbacks:
                callback.best_k_models = {}  # or stage 1, whose error is often lower, would stay the best

    def on_test_start(self) -> None:
        """Warn if there is no stage 2 to test yet."""
        if not self.in_stage2:
            warnings.warn("These weights are from before stage 2, so stage 1 is tested alone.", stacklevel=1)

    def _unfreeze_stage1(self) -> None:
        stored = self.model.stage1.state_dict()  # which leaves out a frozen LLaMA block
        for name, weight in self.model.stage1.named_parameters():
            weight.requires_grad_(name in stored)

    def _finish_stage1(self, checkpoint: str) -> None:
        """Go on to stage 2, with the weights of an OpenSTL `checkpoint` of either method if one is named."""
        if checkpoint:
            path = Path(checkpoint).expanduser()
            weights = read_tensors(path).get("state_dict", {})
            if "values.bounds" not in weights:
                raise CheckpointError(
                    f"{path} is not from an OpenSTL experiment with earthformer or llmdiff: "
                    "give such an experiment's .ckpt file as stage1_ckpt."
                )
            owner = "model.stage1." if "in_stage2" in weights else "model."
            for prefix, module in (owner, self.model.stage1), ("values.", self.values):
                part = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
                load_strictly(module, part, path)
        self.in_stage2.fill_(True)

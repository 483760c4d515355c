"""Scores a trained model on the test split."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from openstl_llmdiff.checks import require_count
from openstl_llmdiff.data import to_codes
from openstl_llmdiff.engine.checkpoint import load_weights, read_checkpoint, require_same_model
from openstl_llmdiff.engine.loading import build_method
from openstl_llmdiff.engine.runner import NowcastRunner
from openstl_llmdiff.errors import ConfigError
from openstl_llmdiff.evaluation import draw_forecast
from openstl_llmdiff.settings import Settings, section

_SHOWN_MEMBERS = 3


class Test:
    """A checkpoint and the config's test data. `members` and `steps` default to the config's."""

    def __init__(self, config: Settings, path: Path, members: int | None, steps: int | None = None) -> None:
        checkpoint = read_checkpoint(path)
        require_same_model(config["model"], checkpoint["config"]["model"], path)
        self.path = path
        self.model = build_method(config["model"])
        load_weights(self.model, checkpoint, path)
        self.two_stages = "stage1" in config["model"]
        if self.two_stages:
            asked: Settings = {"members": members, "steps": steps}
            self.model.sampling = replace(
                self.model.sampling, **{k: v for k, v in asked.items() if v is not None}
            )
        elif steps is not None:
            raise ConfigError("--steps is for diffusion models, and this model is deterministic.")

        self.fields = ["forecast", *["stage1"] * self.two_stages, "persistence"]
        with section("test settings"):
            metrics = [
                {**metric, "field": field} for field in self.fields for metric in config["test_evaluator"]
            ]
            sections = {key: config[key] for key in ("test_dataloader", "test_cfg")}
            self.runner = NowcastRunner(self.model, config, {**sections, "test_evaluator": metrics}, "Test")
            self.dataset = self.runner.test_dataloader.dataset

    def score(self) -> dict[str, Any]:
        scores = self.runner.test()
        sampling = self.model.sampling
        result = {
            "samples": len(self.dataset),
            "members": sampling.members,
            "protocol": "llmdiff",
            "partial": getattr(self.dataset, "partial", False),
            "checkpoint": str(self.path),
        }
        if self.two_stages:
            result |= {"sampler": sampling.sampler, "steps": sampling.steps, "seed": sampling.seed}
        for field in self.fields:
            prefix = f"{field}/"
            result[field] = {k.removeprefix(prefix): v for k, v in scores.items() if k.startswith(prefix)}
        return result

    @torch.no_grad()
    def draw(self, path: Path, index: int, note: str = "") -> None:
        """Draw test sample `index` with its truth, stage 1 and the first members that were scored."""
        require_count("--sample", index, least=0)
        if index >= len(self.dataset):
            raise ConfigError(f"--sample is {index}, but the test samples end at {len(self.dataset) - 1}.")
        sample = self.dataset[index]
        sampling = replace(self.model.sampling, members=min(self.model.sampling.members, _SHOWN_MEMBERS))
        (fields,) = self.model.eval()(
            **self.model.data_preprocessor(default_collate([sample])), sampling=sampling
        )
        forecasts = {"Forecast": fields["forecast"][0]}
        if self.two_stages:
            members = {f"Member {number}": member for number, member in enumerate(fields["forecast"], 1)}
            forecasts = {"Stage 1": fields["stage1"][0], **members}
        rows = {"Truth": sample["target"], **{name: to_codes(frames) for name, frames in forecasts.items()}}
        images = {name: np.asarray(frames[:, 0].cpu()) for name, frames in rows.items()}
        draw_forecast(
            path, sample["observed"][:, 0].numpy(), images, self.model.scale, f"{note}{sample['id']}"
        )

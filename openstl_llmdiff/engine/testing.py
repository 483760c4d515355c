"""Scores a method on the test or validation split."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from openstl_llmdiff.checkpoints.format import read_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method, weightless_method
from openstl_llmdiff.checkpoints.model_settings import require_same_model
from openstl_llmdiff.checkpoints.state import load_weights
from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.files import file_hash
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.engine.runner import NowcastRunner
from openstl_llmdiff.engine.sample_log import SampleLog
from openstl_llmdiff.evaluation import ThresholdMetric, VerificationMetric, draw_forecast
from openstl_llmdiff.evaluation.protocols import find_protocol
from openstl_llmdiff.evaluation.results import Result
from openstl_llmdiff.evaluation.totals import prefixed, under
from openstl_llmdiff.methods import LLMDiff, Method

SPLITS = ("val", "test")
_SHOWN_MEMBERS = 3


class Test:
    """A method and a split of the config's data. `members` and `steps` default to the config's.

    `path` defaults to the work directory's model.pth, which a method without weights does not need.
    `thresholds`, in the model's units, take the place of those in the config's `test_evaluator`.
    """

    def __init__(
        self,
        config: Settings,
        path: Path | None,
        members: int | None,
        steps: int | None = None,
        split: str = "test",
        protocol: str = "llmdiff",
        thresholds: Sequence[float] | None = None,
    ) -> None:
        require_choice("--split", split, SPLITS)
        find_protocol(protocol)
        self.loader: Settings = config.get(f"{split}_dataloader") or {}
        if not self.loader:
            raise ConfigError(f"The config has no {split}_dataloader; add one, or choose another --split.")
        self.config, self.split, self.protocol = config, split, protocol
        self.model, self.path, self.training_seed, self.partial_training = _load_method(config, path)
        # Now, because a training that is still running may replace the file.
        self.weights_hash = file_hash(self.path) if self.path else None
        if steps is not None:
            if not isinstance(self.model, LLMDiff):
                raise ConfigError("--steps is for diffusion models, and this method is none; leave it out.")
            self.model.sampling = replace(self.model.sampling, steps=steps)
        if members is not None and self.model.stochastic:
            self.model.sampling = replace(self.model.sampling, members=members)

        self.fields = [*self.model.fields, "persistence"]
        with section("test settings"):
            # A user's metric need not know of protocols.
            rules = {} if protocol == "llmdiff" else {"protocol": protocol}
            metrics = [{**m, **rules, "field": f} for f in self.fields for m in self._metrics(thresholds)]
            if any(metric.get("protocol", protocol) != protocol for metric in metrics):
                raise ConfigError("The config's test_evaluator names a protocol; choose it with --protocol.")
            sections = {"test_dataloader": self.loader, "test_cfg": config["test_cfg"]}
            self.runner = NowcastRunner(self.model, config, {**sections, "test_evaluator": metrics}, "Test")
            self.dataset = self.runner.test_dataloader.dataset
        self.model.scale.check(self.dataset)
        if self.partial_training:
            self.runner.logger.warning(f"{self.path} was trained on a partial download (--allow-partial).")

    def _metrics(self, thresholds: Sequence[float] | None) -> list[Settings]:
        kind, metrics = ThresholdMetric.__name__, self.config["test_evaluator"]
        if thresholds is not None:
            metrics = [*(m for m in metrics if m["type"] != kind), {"type": kind, "thresholds": thresholds}]
        return [{**m, "scale": asdict(self.model.scale)} if m["type"] == kind else m for m in metrics]

    def score(self, example: int = 0) -> Result:
        """Sample `example` is kept with the result, for a report to draw."""
        log = SampleLog(self._sample(example)["id"])
        self.runner.register_hook(log)
        scores = self.runner.test()
        result = Result(self._record(log) | {field: under(f"{field}/", scores) for field in self.fields}, {})
        for metric in self.runner.test_evaluator.metrics:
            if isinstance(metric, VerificationMetric):
                result.summary.setdefault("curves", {})[metric.field] = metric.total.curves()
                result.details |= prefixed(f"totals/{metric.field}/", metric.total.events.stacked())
                result.details |= {"events": np.array(metric.total.events.names)}
                result.details |= prefixed("example/", log.example)
        return result

    def _record(self, log: SampleLog) -> dict[str, Any]:
        sampling = self.model.sampling
        is_subset = len(self.dataset) == self.loader["dataset"].get("subset")
        record = {
            "samples": len(self.dataset),
            "members": log.members,
            "protocol": self.protocol,
            "split": self.split,
            "partial": getattr(self.dataset, "partial", False) or is_subset,
            "partial_training": self.partial_training,
            "samples_sha256": hashlib.sha256("\n".join(sorted(log.ids)).encode()).hexdigest(),
            "checkpoint": self.path and str(self.path),
            "checkpoint_sha256": self.weights_hash,
            "parts": sorted(set(_parts(self.config["model"]))),
            **asdict(self.model.scale),
            "example": str(log.example_id),
            "training_seed": self.training_seed,
            "seed": sampling.seed if self.model.stochastic else None,
        }
        if isinstance(self.model, LLMDiff):
            record |= {"sampler": sampling.sampler, "steps": sampling.steps}
        metrics = self.runner.test_evaluator.metrics
        if thresholds := {value for m in metrics if isinstance(m, ThresholdMetric) for value in m.codes}:
            record |= {"thresholds": sorted(thresholds), "threshold_units": self.model.scale.units}
        return record

    def _sample(self, index: int) -> dict[str, Any]:
        require_count("--sample", index, least=0)
        if index >= len(self.dataset):
            last = len(self.dataset) - 1
            raise ConfigError(f"--sample is {index}, but the {self.split} samples end at {last}.")
        return self.dataset[index]

    @torch.no_grad()
    def draw(self, path: Path, index: int, note: str = "") -> None:
        """Draw sample `index` with its truth, stage 1 and the first members that were scored."""
        sample = self._sample(index)
        sampling = self.model.sampling
        if sampling.sampler != "matched":  # whose members depend on each other
            sampling = replace(sampling, members=min(sampling.members, _SHOWN_MEMBERS))
        (fields,) = self.model.eval()(
            **self.model.data_preprocessor(default_collate([sample])), sampling=sampling
        )
        forecasts = {"Stage 1": fields["stage1"][0]} if "stage1" in fields else {}
        if self.model.stochastic:
            shown = fields["forecast"][:_SHOWN_MEMBERS]
            forecasts |= {f"Member {number}": member for number, member in enumerate(shown, 1)}
        else:
            forecasts["Forecast"] = fields["forecast"][0]
        rows = {"Truth": sample["target"], **{name: to_codes(frames) for name, frames in forecasts.items()}}
        images = {name: np.asarray(frames[:, 0].cpu()) for name, frames in rows.items()}
        draw_forecast(
            path, sample["observed"][:, 0].numpy(), images, self.model.scale, f"{note}{sample['id']}"
        )


def _load_method(config: Settings, path: Path | None) -> tuple[Method, Path | None, int | None, bool]:
    """The method, its weights' file, and what that records: the training's seed, and if data were absent."""
    settings = config["model"]
    if path is None:
        if (model := weightless_method(settings)) is not None:
            return model, None, None, False
        path = Path(config["work_dir"]) / "model.pth"
        if not path.exists():
            raise CheckpointError(f"{path} does not exist: train first, or name a checkpoint or --work-dir.")
    checkpoint = read_checkpoint(path)
    require_same_model(settings, checkpoint, path)
    model = build_method(settings)
    load_weights(model, checkpoint, path)
    return (
        model,
        path,
        (checkpoint["config"].get("randomness") or {}).get("seed"),
        checkpoint["partial_training"],
    )


def _parts(settings: Settings) -> Iterator[str]:
    """The registered types that a model is made of, and "LLaMA" or "shuffled LLaMA" for a frozen layer."""
    for key, value in settings.items():
        if key == "type":
            yield str(value)
        elif key == "llama" and isinstance(value, dict):
            yield "shuffled LLaMA" if value.get("shuffled") else "LLaMA"
        elif isinstance(value, dict):
            yield from _parts(value)

"""Scores a tiled method on the test or validation split."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from openstl_llmdiff.checkpoints.format import read_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method, weightless_method
from openstl_llmdiff.checkpoints.model_settings import require_same_model, with_constants
from openstl_llmdiff.checkpoints.state import load_weights
from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.files import file_hash
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.data.building import build_dataset
from openstl_llmdiff.engine.history import refuse_trained_data
from openstl_llmdiff.engine.hooks.forecasts import saving_forecasts
from openstl_llmdiff.engine.hooks.samples import SampleLogHook
from openstl_llmdiff.engine.runner import NowcastRunner
from openstl_llmdiff.evaluation import ThresholdMetric, VerificationMetric, draw_forecast
from openstl_llmdiff.evaluation.protocols import find_protocol
from openstl_llmdiff.evaluation.results import Result
from openstl_llmdiff.evaluation.totals import prefixed, under
from openstl_llmdiff.methods import LLMDiff, Method

_SHOWN_MEMBERS = 3


class Test:
    """A method and a split of the config's data, ready to be scored.

    Args:
        config: As `read_config` gives it.
        path: The weights. With None, the work directory's `model.pth`, if the method has any.
        members: The size of the ensemble. With None, the config's.
        steps: The steps of a diffusion model's sampler. With None, the config's.
        split: "val" or "test".
        protocol: The name of the rules to score by.
        thresholds: In the model's units. They take the place of those in the config's `test_evaluator`.

    Raises:
        InputError: The config, the weights or the data cannot be used, or the weights were trained on the
            data that are to be scored.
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
        require_choice("--split", split, ("val", "test"))
        find_protocol(protocol)
        self.loader: Settings = config.get(f"{split}_dataloader") or {}
        if not self.loader:
            raise ConfigError(f"The config has no {split}_dataloader; add one, or choose another --split.")
        self.config, self.split, self.protocol = config, split, protocol
        self.path = path or _default_weights(config)
        checkpoint = read_checkpoint(self.path) if self.path else {}
        # Now, because a training that is still running may replace the file.
        self.weights_hash = file_hash(self.path) if self.path else None
        self.partial_training = checkpoint.get("partial_training", False)
        self.training_seed = (checkpoint.get("config", {}).get("randomness") or {}).get("seed")
        self.model = _load_method(config["model"], checkpoint, self.path)
        _set_sampling(self.model, members, steps)
        self.fields = [*self.model.fields, "persistence"]

        self.dataset = build_dataset(config, split)
        self.model.check_dataset(self.dataset)
        if self.path:
            refuse_trained_data(checkpoint, self.path, self.dataset, split)
        with section("test settings"):
            sections = {
                "test_dataloader": {**self.loader, "dataset": self.dataset},
                "test_cfg": config["test_cfg"],
                "test_evaluator": self._metrics(thresholds),
            }
            self.runner = NowcastRunner(self.model, config, sections, "Test")
            loop = self.runner.test_loop
        if len(config["test_evaluator"]) > 1:  # which may give one score twice
            self.runner.try_metrics(loop)
        if self.partial_training:
            self.runner.logger.warning(f"{self.path} was trained on a partial download (--allow-partial).")

    def _metrics(self, thresholds: Sequence[float] | None) -> list[Settings]:
        """The config's metrics, once for each field."""
        kind = ThresholdMetric.__name__
        metrics = [dict(metric) for metric in self.config["test_evaluator"]]
        if thresholds is not None:
            metrics = [metric for metric in metrics if metric["type"] != kind]
            metrics.append({"type": kind, "thresholds": thresholds})
        for metric in metrics:
            if metric["type"] == kind:
                metric["scale"] = asdict(self.model.scale)
            if self.protocol != "llmdiff":  # under the default, a user's metric need not know of protocols
                metric["protocol"] = self.protocol
            if metric.get("protocol", self.protocol) != self.protocol:
                raise ConfigError("The config's test_evaluator names a protocol; choose it with --protocol.")
        return [{**metric, "field": field} for field in self.fields for metric in metrics]

    def score(self, example: int = 0, save_forecasts: Path | None = None) -> Result:
        """Score every sample.

        Args:
            example: The number of the sample that is kept with the result, for a report to draw.
            save_forecasts: An .h5 file for all members, which `replaying` reads.
        """
        log = SampleLogHook(self._sample(example)["id"])
        self.runner.register_hook(log)
        with ExitStack() as stack:
            if save_forecasts:
                self.runner.register_hook(stack.enter_context(saving_forecasts(save_forecasts)))
            scores = self.runner.test()
        by_field = {field: under(f"{field}/", scores) for field in self.fields}
        result = Result(self._record(log) | by_field, {})
        for metric in self.runner.test_evaluator.metrics:
            if isinstance(metric, VerificationMetric):
                result.summary.setdefault("curves", {})[metric.field] = metric.total.curves()
                result.details |= prefixed(f"totals/{metric.field}/", metric.total.events.stacked())
                result.details |= {"events": np.array(metric.total.events.names)}
                result.details |= prefixed("example/", log.example)
        return result

    def _record(self, log: SampleLogHook) -> dict[str, Any]:
        """What was tested, and how."""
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
            if sampling.guidance != 1:
                record["guidance"] = sampling.guidance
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

    def draw(self, path: Path, index: int, note: str = "") -> None:
        """Draw a sample with its truth, stage 1 and the first members that are scored.

        Args:
            path: The PNG file to write.
            index: The sample's number.
            note: What the title starts with.
        """
        sample = self._sample(index)
        sampling = self.model.sampling
        if sampling.sampler != "matched":  # whose members depend on each other
            sampling = replace(sampling, members=min(sampling.members, _SHOWN_MEMBERS))
        batch = self.model.data_preprocessor(default_collate([sample]))
        with self.model.evaluating():
            (fields,) = self.model(**batch, sampling=sampling)
        forecasts = {"Stage 1": fields["stage1"][0]} if "stage1" in fields else {}
        if self.model.stochastic:
            shown = fields["forecast"][:_SHOWN_MEMBERS]
            forecasts |= {f"Member {number}": member for number, member in enumerate(shown, 1)}
        else:
            forecasts["Forecast"] = fields["forecast"][0]
        rows = {"Truth": sample["target"], **{name: to_codes(frames) for name, frames in forecasts.items()}}
        images = {name: np.asarray(frames[:, 0].cpu()) for name, frames in rows.items()}
        observed = sample["observed"][:, 0].numpy()
        draw_forecast(path, observed, images, self.model.scale, f"{note}{sample['id']}")


def replaying(config: Settings, path: Path) -> dict[str, Any]:
    """The config with the saved forecasts in `path` in place of its model, for a `Test` without weights."""
    task = {key: value for key, value in config["model"].items() if key in ("shape", "scale")}
    return {**config, "model": {"type": "SavedForecasts", "path": str(path), **task}}


def _default_weights(config: Settings) -> Path | None:
    if weightless_method(config["model"]) is not None:
        return None
    path = Path(config["work_dir"]) / "model.pth"
    if not path.exists():
        raise CheckpointError(f"{path} does not exist: train first, or name a checkpoint or --work-dir.")
    return path


def _load_method(settings: Settings, checkpoint: Settings, path: Path | None) -> Method:
    if path is None:
        method = build_method(settings)
    else:
        require_same_model(settings, checkpoint, path)
        method = build_method(with_constants(settings, checkpoint))
        load_weights(method, checkpoint, path)
    if not isinstance(method, Method):
        raise ConfigError(
            f"{settings['type']} forecasts whole composites, and test scores tiles: use llmdiff hindcast."
        )
    return method


def _set_sampling(method: Method, members: int | None, steps: int | None) -> None:
    if steps is not None:
        if not isinstance(method, LLMDiff):
            raise ConfigError("--steps is for diffusion models, and this method is none; leave it out.")
        method.sampling = replace(method.sampling, steps=steps)
    if members is not None and method.stochastic:
        method.sampling = replace(method.sampling, members=members)


def _parts(settings: Settings) -> Iterator[str]:
    """The registered types that a model is made of, and "LLaMA" or "shuffled LLaMA" for a frozen layer."""
    for key, value in settings.items():
        if key == "type":
            yield str(value)
        elif key == "llama" and isinstance(value, dict):
            yield "shuffled LLaMA" if value.get("shuffled") else "LLaMA"
        elif isinstance(value, dict):
            yield from _parts(value)

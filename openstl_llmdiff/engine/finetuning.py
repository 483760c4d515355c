"""Fine-tuning a model on a radar archive, without a config."""

import math
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from openstl_llmdiff.checkpoints.format import read_checkpoint, write_checkpoint
from openstl_llmdiff.checkpoints.loading import load_method
from openstl_llmdiff.checkpoints.paths import llama_name
from openstl_llmdiff.checkpoints.state import llama_records
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import claim_output, refuse_inputs
from openstl_llmdiff.core.settings import Settings, llama_sections, section
from openstl_llmdiff.data.held_back import Periods, cut_archive
from openstl_llmdiff.engine.config import has_two_stages, read_config, shipped_configs
from openstl_llmdiff.engine.training import train
from openstl_llmdiff.engine.work_dir import WorkDir
from openstl_llmdiff.methods.base import BaseMethod, Method
from openstl_llmdiff.methods.rain.method import RainNowcast
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import show

_MARK = "finetune"  # the key, in a checkpoint's config, of the outcome that it was written with
_STAGE1_SHARE = 1 / 3  # of the time limit
_MOST_EPOCHS = 20  # which ends the training of a small archive, or on a fast machine, before the limit
_WARMUP_UPDATES = 20  # in which a fresh optimiser learns the size of the gradients
_SMALL_TILE_PIXELS = (
    128 * 128
)  # larger tiles take the batch of the SEVIR configs, and others that of radar-mini
# Five validations of this many samples for each minute of the limit take about a fifth of it on a CPU.
_SAMPLES_PER_MINUTE, _LEAST_SAMPLES, _MOST_SAMPLES = 16, 8, 512


@dataclass(frozen=True)
class Outcome:
    """What fine-tuning achieved. As text, it is a sentence that says so.

    Attributes:
        before: The CRPS of the starting weights on the held-back period.
        after: The CRPS of the weights that were written, which is `before` unless training beat it.
        updates: The updates that the last stage made.
        held_back_from: The start of that period, in UTC.
    """

    before: float
    after: float
    updates: int
    held_back_from: str

    @property
    def improved(self) -> bool:
        """Whether new weights were written."""
        return self.after < self.before

    def __str__(self) -> str:
        period = f"the held-back frames from {self.held_back_from} on"
        if not self.improved:
            return f"Fine-tuning did not lower the CRPS on {period}, so the starting weights are kept."
        gain = 1 - self.after / self.before
        scores = f"from {self.before:.4g} to {self.after:.4g}"
        return f"Fine-tuning lowered the CRPS on {period} by {gain:.2%}, {scores}."


def finetune(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    time_limit: float = 10,
    **reading: Any,
) -> Outcome:
    """Train a model gently on an archive, and keep the result only if it forecasts the latest rain better.

    Args:
        model: "rain", or the path of a checkpoint.
        inputs: Radar files, folders or patterns, all on one grid.
        out: The `.pth` file for the better weights. Only an earlier result of `finetune` is replaced.
        time_limit: In minutes, for all of the work. It always makes one update and two validations.
        **reading: What the files do not say, as the fields of `Reading`, such as `pixel_km`.

    Returns:
        The scores before and after.

    Raises:
        InputError: The model, the files or `out` cannot be used, or the archive has too little rain.
    """
    started_at = time.time()
    if not isinstance(time_limit, int | float) or not 0 < time_limit < math.inf:
        raise ConfigError(f"The time limit must be a positive number of minutes, not {time_limit!r}.")
    roots = [Path(root).expanduser() for root in ([inputs] if isinstance(inputs, str | Path) else inputs)]
    out = Path(out).expanduser()
    method, source = load_method(model, device="cpu")
    if not any(weight.requires_grad for weight in method.parameters()):
        raise ConfigError(f"{source.name} has no weights to fine-tune: give a trained model, such as rain.")
    refuse_inputs([out], [source.path])
    claim_output(out, ".pth", lambda path: _MARK in read_checkpoint(path)["config"])
    with section("reading options"):
        periods = cut_archive(open_archive(roots, Reading(**reading), method.needs.scale, strict=True))

    start = read_checkpoint(source.path)
    archive = {"root": [str(root) for root in roots], "reading": reading}
    config = _config(method, start, archive, periods, started_at, time_limit)
    with TemporaryDirectory(prefix="llmdiff-finetune-") as work_dir:
        folder = WorkDir(Path(work_dir))
        train({**config, "load_from": str(source.path), "work_dir": work_dir}, allow_cpu=True)
        tuned, progress = read_checkpoint(folder.model), read_checkpoint(folder.last)["training"]
    best = progress["best"]
    outcome = Outcome(best["start"], best["score"], progress["iter"], show(periods.held_back_from))

    kept = tuned if outcome.improved else start
    record = {**kept["config"], _MARK: asdict(outcome)}
    write_checkpoint(
        out, method, record, kept["state_dict"], None, kept["partial_training"], kept["trained_on"]
    )
    return outcome


def _config(
    method: BaseMethod,
    start: Settings,
    archive: Settings,
    periods: Periods,
    started_at: float,
    minutes: float,
) -> dict[str, Any]:
    """The run's config. Of the checkpoint's it takes only the model, so that a file chooses no other code."""
    held_back_samples = int(np.clip(_SAMPLES_PER_MINUTE * minutes, _LEAST_SAMPLES, _MOST_SAMPLES))
    model = _with_llama_sources(start["config"]["model"], method)
    if isinstance(method, RainNowcast):
        recipe, score = _rain_recipe(method, archive, periods, held_back_samples), "forecast/loss"
    elif isinstance(method, Method):
        recipe, score = _tiled_recipe(method, archive, periods, held_back_samples), "forecast/crps"
    else:
        raise ConfigError(f"finetune has no recipe for {model['type']}: use train with load_from.")
    batch_size = recipe["train_dataloader"]["batch_size"]
    config = {
        **recipe,
        "model": model,
        "train_cfg": {"type": "UpdateLoop", "total_batch": batch_size, "max_epochs": _MOST_EPOCHS},
        # The number of updates is not known beforehand, so the weights' average stands in for a falling rate.
        "param_scheduler": {
            "type": "LinearLR",
            "start_factor": 0.1,
            "end": _WARMUP_UPDATES,
            "by_epoch": False,
        },
        "val_cfg": {},
        "custom_hooks": _hooks(score, deadline=started_at + 60 * minutes),
        "visualizer": {"type": "Visualizer", "vis_backends": []},
    }
    config["train_cfg"]["val_interval"] = _MOST_EPOCHS  # `TimeLimitHook` says when to validate
    if has_two_stages(config):
        config["stage1"] = {"custom_hooks": _hooks("forecast/mse", started_at + 60 * minutes * _STAGE1_SHARE)}
    return config


def _hooks(score: str, deadline: float) -> list[Settings]:
    return [
        {"type": "WeightAverageHook"},
        {"type": "BestWeightsHook", "score": score},
        {"type": "TimeLimitHook", "deadline": deadline},
    ]


def _rain_recipe(
    method: RainNowcast, archive: Settings, periods: Periods, held_back_samples: int
) -> dict[str, Any]:
    """The shipped recipe's optimiser and samples, on the one archive."""
    shipped = read_config(shipped_configs() / "radar_days" / "rain.py")
    recipe = {
        key: shipped[key] for key in ("train_dataloader", "val_dataloader", "val_evaluator", "optim_wrapper")
    }
    shared = {**archive, "sources": None, "scene": method.constants()["scene"]}
    recipe["train_dataloader"]["dataset"] |= {**shared, "end": str(periods.train_until)}
    held_back = {"start": str(periods.held_back_from), "samples": held_back_samples}
    recipe["val_dataloader"]["dataset"] |= {**shared, **held_back}
    return recipe


def _tiled_recipe(
    method: Method, archive: Settings, periods: Periods, held_back_samples: int
) -> dict[str, Any]:
    """AdamW on random crops at the model's own scale."""
    shape = method.shape
    dataset = {
        **archive,
        "type": "ArchiveDataset",
        "scale": asdict(method.scale),
        "observed": shape.observed,
        "predicted": shape.predicted,
        "size": [shape.height, shape.width],
        "test_from": str(periods.end),
    }
    training = {"split": "train", "val_from": str(periods.train_until), "augment": True}
    held_back = {"split": "val", "val_from": str(periods.held_back_from), "subset": held_back_samples}
    batch_size = 2 if shape.height * shape.width > _SMALL_TILE_PIXELS else 4
    return {
        "train_dataloader": {"batch_size": batch_size, "dataset": dataset | training},
        "val_dataloader": {"batch_size": batch_size, "dataset": dataset | held_back},
        "val_evaluator": [{"type": "MSEMetric"}, {"type": "CRPSMetric"}],
        # The rate is a limit: with `load_from`, a stage takes a tenth of the one that it was trained at.
        "optim_wrapper": {"optimizer": {"type": "AdamW", "lr": 1e-3}, "clip_grad": {"max_norm": 1.0}},
    }


def _with_llama_sources(settings: Settings, method: BaseMethod) -> Settings:
    """A checkpoint knows a LLaMA folder by its name alone, and the loaded method where that is."""
    sources = {llama_name(record["source"]): record["source"] for record in llama_records(method).values()}
    settings = deepcopy(settings)
    for llama in llama_sections(settings):
        llama["source"] = sources.get(llama["source"], llama["source"])
    return settings

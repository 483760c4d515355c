"""Fine-tuning a model on a radar archive, without a config."""

import math
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from logging import WARNING
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from mmengine.logging import print_log

from openstl_llmdiff.checkpoints.format import read_checkpoint, write_checkpoint
from openstl_llmdiff.checkpoints.loading import load_method
from openstl_llmdiff.checkpoints.paths import llama_name
from openstl_llmdiff.checkpoints.state import llama_records
from openstl_llmdiff.core.checks import is_positive_number
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import claim_output, refuse_inputs
from openstl_llmdiff.core.settings import Settings, llama_sections, section
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.data.held_back import Periods, cut_archive
from openstl_llmdiff.data.provenance import overlap, trainings_in
from openstl_llmdiff.engine.config import has_two_stages, read_config, shipped_configs, stages_of
from openstl_llmdiff.engine.starting_weights import trained_rate
from openstl_llmdiff.engine.training import train
from openstl_llmdiff.engine.work_dir import WorkDir
from openstl_llmdiff.methods.base import BaseMethod, Method
from openstl_llmdiff.methods.rain.method import RainNowcast
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.screening import as_warnings
from openstl_llmdiff.radar.times import show

_MARK = "finetune"  # the key, in a checkpoint's config, of the outcome that it was written with
_STAGE1_SHARE = 1 / 3  # of the time limit
_STAGE1_SCORE = "forecast/mse"
_MOST_EPOCHS = 20  # which ends the training of a small archive, or on a fast machine, before the limit
_WARMUP_UPDATES = 20  # in which a fresh optimiser learns the size of the gradients
# Larger tiles take the batch of the SEVIR configs, and others that of radar-mini.
_SMALL_TILE_PIXELS = 128 * 128
# Five validations of this many samples for each minute of the limit take about a tenth of it on a CPU.
_SAMPLES_PER_MINUTE, _LEAST_SAMPLES, _MOST_SAMPLES = 16, 8, 512
# Reading this many pixels and finding their motion takes about a tenth of a minute on a CPU.
_PIXELS_PER_MINUTE = 64e6
# The standard deviation of one sample's gain, as a share of the mean score. It grows as the weights move,
# so this allows three times what rain shows after its first updates.
_SAMPLE_NOISE = 0.05


@dataclass(frozen=True)
class Outcome:
    """What fine-tuning achieved. As text, it is a sentence that says so.

    Attributes:
        before: The CRPS of the starting weights on the held-back period.
        best: The lowest CRPS of any weights there, which is `before` unless training beat it.
        samples: How many held-back samples the scores are of.
        updates: The updates that the last stage made.
        held_back_from: The start of that period, in UTC.
    """

    before: float
    best: float
    samples: int
    updates: int
    held_back_from: str

    @property
    def least_gain(self) -> float:
        """The share of `before` that the choice of samples may give by chance: two standard errors."""
        return 2 * _SAMPLE_NOISE / math.sqrt(self.samples)

    @property
    def improved(self) -> bool:
        """Whether training gained more than `least_gain`, so that new weights were written."""
        return self.best < (1 - self.least_gain) * self.before

    @property
    def after(self) -> float:
        """The CRPS of the weights that were written."""
        return self.best if self.improved else self.before

    def __str__(self) -> str:
        training = f"Fine-tuning for {counted(self.updates, 'update')}"
        score = f"the CRPS on the held-back frames from {self.held_back_from} on"
        if self.best >= self.before:
            return f"{training} did not lower {score}, so the starting weights are kept."
        gain = f"{training} lowered {score} by {1 - self.best / self.before:.2%}"
        if not self.improved:
            return f"{gain}, but under {self.least_gain:.2%} may be chance, so the starting weights are kept."
        return f"{gain}, from {self.before:.4g} to {self.best:.4g}."


def finetune(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    time_limit: float = 10,
    **reading: Any,
) -> Outcome:
    """Train a model gently on an archive, and keep the result only if it forecasts the latest rain better.

    If a signal or a fault ends the training early, `out` gets the best weights so far, if they had gained.

    Args:
        model: "rain", or the path of a checkpoint.
        inputs: Radar files, folders or patterns. Faulty files and frames are left out, with a warning.
        out: The `.pth` file for the better weights. Only an earlier result of `finetune` is replaced.
        time_limit: In minutes, for all of the work. It always makes one update and two validations.
        **reading: What the files do not say, as the fields of `Reading`, such as `pixel_km`.

    Returns:
        The scores before and after.

    Raises:
        InputError: The model, the files or `out` cannot be used, or the archive has too little rain.
    """
    started_at = time.time()
    if not is_positive_number(time_limit):
        raise ConfigError(f"The time limit must be a positive number of minutes, not {time_limit!r}.")
    roots = [Path(root).expanduser() for root in ([inputs] if isinstance(inputs, str | Path) else inputs)]
    out = Path(out).expanduser()
    method, source = load_method(model, device="cpu")
    if not any(weight.requires_grad for weight in method.parameters()):
        raise ConfigError(f"{source.name} has no weights to fine-tune: give a trained model, such as rain.")
    refuse_inputs([out], [source.path])
    claim_output(out, ".pth", lambda path: _MARK in read_checkpoint(path)["config"])
    with section("reading options"):
        options = Reading(**reading)
    periods = _cut(open_archive(roots, options, method.needs.scale), time_limit)

    start = read_checkpoint(source.path)
    archive = {"root": [str(root) for root in roots], "reading": reading}
    config = _config(method, start, archive, periods, started_at, time_limit)
    with TemporaryDirectory(prefix="llmdiff-finetune-") as work_dir:
        config |= {"load_from": str(source.path), "work_dir": work_dir}
        progress = WorkDir(Path(work_dir)).last
        try:
            train(config, allow_cpu=True, archive=replace(periods.radar, name=roots[0].resolve().name))
        except BaseException:
            _rescue(progress, out, method, periods)
            raise
        tuned = read_checkpoint(progress)
    known = [training["train"] for training in trainings_in(source.trained_on) if "train" in training]
    if any(overlap(record, tuned["trained_on"]["val"]) for record in known):
        warning = f"{source.name} was trained on the held-back period, which favours the starting weights."
        print_log(warning, "current", WARNING)
    outcome = _outcome(tuned, periods)
    _write(out, method, tuned if outcome.improved else start, outcome)
    return outcome


def _cut(radar: Radar, minutes: float) -> Periods:
    """Cut the archive, and say what is left out of it, which may be why too little remains."""
    try:
        periods = cut_archive(radar, most_frames=_PIXELS_PER_MINUTE * minutes / math.prod(radar.grid.shape))
        radar = periods.radar
    finally:
        for warning in as_warnings(radar.skipped):
            print_log(warning, "current", WARNING)
    return periods


def _outcome(tuned: Settings, periods: Periods) -> Outcome:
    best, updates = tuned["training"]["best"], tuned["training"]["iter"]
    samples = tuned["trained_on"]["val"]["samples"]
    return Outcome(best["start"], best["score"], samples, updates, show(periods.held_back_from))


def _write(out: Path, method: BaseMethod, kept: Settings, outcome: Outcome) -> None:
    config = {**kept["config"], _MARK: asdict(outcome)}
    write_checkpoint(
        out, method, config, kept["state_dict"], None, kept["partial_training"], kept["trained_on"]
    )


def _rescue(progress: Path, out: Path, method: BaseMethod, periods: Periods) -> None:
    """Write what an unfinished training has gained. Without a gain, `out` stays as it is."""
    if not progress.exists():
        return
    tuned = read_checkpoint(progress)
    is_whole_model = tuned["training"]["best"]["name"] != _STAGE1_SCORE
    if is_whole_model and (outcome := _outcome(tuned, periods)).improved:
        _write(out, method, tuned, outcome)
        print_log(f"Stopped early. {outcome} The model is in {out}.", "current")


def _config(
    method: BaseMethod,
    start: Settings,
    archive: Settings,
    periods: Periods,
    started_at: float,
    minutes: float,
) -> dict[str, Any]:
    """The run's config. Of the checkpoint's it takes the model and the rates, so a file chooses no code."""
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
    # Training takes a tenth of these rates. As the result stores them whole, tuning it again takes the same.
    rates = [trained_rate(stage, start["config"]) for stage in stages_of(config)]
    config["optim_wrapper"]["optimizer"]["lr"] = rates[-1]
    if has_two_stages(config):
        config["stage1"] = {
            "custom_hooks": _hooks(_STAGE1_SCORE, deadline=started_at + 60 * minutes * _STAGE1_SHARE),
            "optim_wrapper": {"optimizer": {"lr": rates[0]}},
        }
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
        # The rate is for a checkpoint that does not state its own.
        "optim_wrapper": {"optimizer": {"type": "AdamW", "lr": 1e-3}, "clip_grad": {"max_norm": 1.0}},
    }


def _with_llama_sources(settings: Settings, method: BaseMethod) -> Settings:
    """A checkpoint knows a LLaMA folder by its name alone, and the loaded method where that is."""
    sources = {llama_name(record["source"]): record["source"] for record in llama_records(method).values()}
    settings = deepcopy(settings)
    for llama in llama_sections(settings):
        llama["source"] = sources.get(llama["source"], llama["source"])
    return settings

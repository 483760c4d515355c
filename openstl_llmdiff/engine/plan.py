"""What `train` will do: start, resume or skip each stage, or refuse. Nothing here touches the disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.settings import Difference, Settings
from openstl_llmdiff.engine.batches import Length
from openstl_llmdiff.engine.changes import Change, best_weights_hooks, first_change
from openstl_llmdiff.engine.config import SOURCE_KEYS, Stage, has_two_stages, source_of, stages_of

DataRecords = Mapping[str, Settings]
"""What `describe_dataset` says of a stage's "train" data and, if it has any, its "val" data."""


@dataclass(frozen=True)
class Progress:
    """How far a stage has come.

    Attributes:
        updates: The finished updates.
        samples: The size of the training set.
        stopped: Whether a hook has ended the stage early.
        ended: Whether no update and no validation was left.
        best_epochs: The epoch of the best weights, under the name of the score that chose them.
    """

    updates: int
    samples: int
    stopped: bool = False
    ended: bool = False
    best_epochs: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says about the run that wrote it. A file of format 1 has no `data`."""

    path: Path
    config: Settings
    data: DataRecords = field(default_factory=dict)
    progress: Progress | None = None


@dataclass(frozen=True)
class Disk:
    """All that a plan depends on besides the config.

    Attributes:
        data: For each stage's label, its data. A stage without weights to train has no entry.
        hashes: The SHA-256 of `load_from` and `stage1.load_from`, under these keys, if the file exists.
        last: `last.pth`, the progress of the latest stage.
        stage1: `stage1.pth`, the finished first stage.
        model: `model.pth`, the finished run.
    """

    data: Mapping[str, DataRecords]
    hashes: Mapping[str, str] = field(default_factory=dict)
    last: Saved | None = None
    stage1: Saved | None = None
    model: Saved | None = None


class Action(Enum):
    """What happens to a stage."""

    START = auto()
    RESUME = auto()
    SKIP = auto()
    SAVE_UNTRAINED = auto()


class Ending(NamedTuple):
    """Why a resumed stage has no update left, and the setting that would let it go on."""

    reason: str
    limit: str


@dataclass(frozen=True)
class Step:
    """An action on a stage. A stage that is resumed with an `ending` is only validated, if due, and saved."""

    stage: Stage
    action: Action
    ending: Ending | None = None


def plan(config: Settings, disk: Disk, resume: bool) -> list[Step]:
    """Decide what becomes of each stage.

    Args:
        config: The run's config.
        disk: The work directory's checkpoints, the data and the starting weights.
        resume: Whether an unfinished stage may go on.

    Returns:
        A step for each stage, in order. Their configs also hold the hashes of the starting weights.

    Raises:
        CheckpointError: The work directory holds another run, or an unfinished one and `resume` is off.
        ConfigError: The config asks for what cannot be done.
    """
    last_is_stage1 = bool(disk.last and has_two_stages(config) and not has_two_stages(disk.last.config))
    first_progress, final_progress = (disk.last, None) if last_is_stage1 else (None, disk.last)
    config = _with_source_hashes(config, disk, needed=not (disk.model or final_progress))
    *first, final = stages = stages_of(config)

    if disk.model:
        goes_on = resume and final_progress is not None
        _require_same_run(final, disk.model, disk, resumed=goes_on)
        if not goes_on:
            return [Step(stage, Action.SKIP) for stage in stages]
    _require_usable_sources(final, disk)
    if final_progress:
        skipped = [Step(stage, Action.SKIP) for stage in first]
        return [*skipped, _resume(final, final_progress, disk, resume)]
    first_steps = [_plan_stage1(stage, config, first_progress, disk, resume) for stage in first]
    return [*first_steps, _start(final, disk)]


def _plan_stage1(stage: Stage, config: Settings, progress: Saved | None, disk: Disk, resume: bool) -> Step:
    if source_of(config, "stage1.load_from"):
        if progress and not disk.stage1:
            raise CheckpointError(
                f"{progress.path} is an unfinished stage 1, which stage 2 would overwrite: "
                "leave out stage1.load_from to continue it, or give another --work-dir."
            )
        return Step(stage, Action.SKIP)
    if disk.stage1:
        _require_same_stage1(stage, disk.stage1, Change.MOVED if resume else Change.NONE)
        _require_same_data(stage, disk.stage1, disk)
        return Step(stage, Action.SKIP)
    return _resume(stage, progress, disk, resume) if progress else _start(stage, disk)


def _start(stage: Stage, disk: Disk) -> Step:
    return Step(stage, Action.START if stage.label in disk.data else Action.SAVE_UNTRAINED)


def _resume(stage: Stage, saved: Saved, disk: Disk, resume: bool) -> Step:
    if not resume:
        raise CheckpointError(
            f"{saved.path.parent} holds an unfinished run: "
            "continue it with --resume, or give another --work-dir."
        )
    _require_same_run(stage, saved, disk, resumed=True)
    if saved.progress is None:
        raise CheckpointError(f"{saved.path} holds weights alone, so training cannot go on from it.")
    adjustment = first_change(stage.config, saved.config, Change.MOVED)
    ending = _ending(stage.config, saved.progress, adjustment)
    if ending and adjustment and saved.progress.ended:
        raise ConfigError(
            f"The stage in {saved.path} {ending.reason}, so the change would train nothing ({adjustment}): "
            f"raise {ending.limit} to go on, or give another --work-dir."
        )
    return Step(stage, Action.RESUME, ending)


def _ending(config: Settings, progress: Progress, adjustment: Difference | None) -> Ending | None:
    loop = config["train_cfg"]
    length = Length(progress.samples, loop["total_batch"], loop["max_epochs"], loop.get("max_iters"))
    if progress.updates >= length.updates:
        reason = f"has reached its length, with {progress.updates} updates"
        return Ending(reason, "train_cfg.max_epochs or max_iters")
    epoch = progress.updates // length.updates_per_epoch
    # Under other settings, an early stop holds only if they would have stopped the stage too.
    if progress.stopped and (not adjustment or _out_of_patience(config, progress, epoch)):
        return Ending(f"stopped early after epoch {epoch}", "BestWeightsHook's patience")
    return None


def _out_of_patience(config: Settings, progress: Progress, epoch: int) -> bool:
    for hook in best_weights_hooks(config).values():
        best_epoch, patience = progress.best_epochs.get(hook.get("score", "")), hook.get("patience")
        if best_epoch is not None and isinstance(patience, int) and epoch - best_epoch >= patience:
            return True
    return False


def _require_same_run(stage: Stage, saved: Saved, disk: Disk, resumed: bool) -> None:
    refusal = f"{saved.path} is from another run"
    if change := first_change(stage.config, saved.config, Change.ADJUSTED):
        raise CheckpointError(f"{refusal}: {change}; give another --work-dir.")
    if has_two_stages(stage.config) and not source_of(stage.config, "stage1.load_from"):
        saved_stage1 = replace(saved, config=stages_of(saved.config)[0].config)
        _require_same_stage1(stages_of(stage.config)[0], saved_stage1, Change.MOVED)
    _require_same_data(stage, saved, disk)
    if not resumed and (change := first_change(stage.config, saved.config, Change.NONE)):
        other_way = "continue it with --resume, or " if disk.last else ""
        raise CheckpointError(f"{refusal}: {change}; {other_way}give another --work-dir.")


def _require_same_stage1(stage: Stage, saved: Saved, allowed: Change) -> None:
    """A finished stage 1 is not trained again, so the config must ask for the one that is there."""
    change = first_change(stage.config, saved.config, allowed)
    if change is None:
        return
    keep_it = f"keep it with --cfg-options stage1.{change.key}={change.theirs}, or "
    other_way = "" if change.key.startswith("model") else keep_it
    raise CheckpointError(
        f"{saved.path} has another finished stage 1: {change}; {other_way}give another --work-dir."
    )


def _require_same_data(stage: Stage, saved: Saved, disk: Disk) -> None:
    advice = "give the same data, from wherever they are now, or another --work-dir"
    data = disk.data.get(stage.label, {})
    if saved.progress and data and saved.progress.samples != data["train"]["samples"]:
        raise CheckpointError(
            f"{saved.path} was trained on {saved.progress.samples} samples, "
            f"and the data now have {data['train']['samples']}: {advice}."
        )
    for split, ours in data.items():
        theirs = saved.data.get(split, ours)
        if ours["fingerprint"] != theirs["fingerprint"]:
            raise CheckpointError(
                f"{saved.path} is from a run on other data: the {split} split of {ours['name']} "
                f"differs from what {theirs['name']} held then; {advice}."
            )


def _require_usable_sources(final: Stage, disk: Disk) -> None:
    if source_of(final.config, "stage1.load_from") and not has_two_stages(final.config):
        raise ConfigError("stage1.load_from is set, but the model has only one stage.")
    if source_of(final.config, "load_from") and final.label not in disk.data:
        raise ConfigError("load_from is set, but the method has no weights to fine-tune: leave it out.")


def _with_source_hashes(config: Settings, disk: Disk, needed: bool) -> dict[str, Any]:
    """The config as checkpoints record it: it knows its starting weights by their hashes.

    The files are `needed` until the last stage has weights of its own in the work directory.
    """
    saved = disk.last or disk.model or disk.stage1
    recorded = dict(config)
    for key in SOURCE_KEYS:
        source, content = source_of(config, key), disk.hashes.get(key)
        if source and needed and content is None:
            raise CheckpointError(f"The {key} file {source} does not exist: name a run's model.pth.")
        prefix = key.replace(".", "_")
        location = sha256(str(source).encode()).hexdigest()  # a checkpoint holds no path
        # A first stage's checkpoint says nothing of what the second was given.
        if saved and (key == "load_from" or has_two_stages(saved.config)):
            their_content = saved.config.get(f"{prefix}_sha256")
            if not needed and location == saved.config.get(f"{prefix}_path_sha256"):
                content = their_content  # the file may since have been replaced, as by more training
            _require_same_source(key, source, content, saved, their_content)
            content = their_content or content
        if source:
            recorded |= {f"{prefix}_sha256": content, f"{prefix}_path_sha256": location}
    return recorded


def _require_same_source(
    key: str, source: Path | None, ours: str | None, saved: Saved, theirs: str | None
) -> None:
    their_source = source_of(saved.config, key)
    both_known = ours is not None and theirs is not None
    if bool(source) == bool(their_source) and (ours == theirs or not both_known):
        return
    start = "random weights"
    if their_source:
        start = f"{their_source.name} (sha256 {theirs[:12]})" if theirs else their_source.name
    raise CheckpointError(
        f"{saved.path} is from a run that started from {start}, and {key} is "
        f"{'another file' if source else 'not set'}: give the run's own, or another --work-dir."
    )

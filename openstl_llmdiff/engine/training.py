"""Trains a config's stages in turn, in one work directory, as `plan` decides."""

from pathlib import Path

import torch
from mmengine.dist import barrier, is_main_process
from mmengine.logging import print_log

from openstl_llmdiff.checkpoints.format import read_checkpoint, write_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method, weightless_method
from openstl_llmdiff.checkpoints.model_settings import with_constants
from openstl_llmdiff.checkpoints.state import weights_of
from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.devices import unusable_gpu
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import file_hash
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.data.provenance import overlap
from openstl_llmdiff.engine.config import SOURCE_KEYS, Stage, source_of, stages_of
from openstl_llmdiff.engine.history import StageData, open_data
from openstl_llmdiff.engine.hooks.estimate import FinishTimeHook
from openstl_llmdiff.engine.plan import Action, Disk, Step, plan
from openstl_llmdiff.engine.stage_runner import StageRunner
from openstl_llmdiff.engine.starting_weights import (
    fine_tuning_rate,
    is_fine_tuning,
    load_first_stage,
    load_whole_model,
)
from openstl_llmdiff.engine.work_dir import WorkDir
from openstl_llmdiff.radar.frames import Radar


def train(
    config: Settings, resume: bool = False, allow_cpu: bool = False, archive: Radar | None = None
) -> Path:
    """Train every stage that is not finished or supplied.

    Data are known again by a hash of their sample list and of 32 samples, so an edit of a few other samples
    goes unnoticed. On resuming, paths, processes, batch size, workers, sampling, attention, precision,
    `compile` and logging may change. So may the length, learning rate, validation interval, score and
    patience of the stage in progress, or of a last stage that has ended. Patience counts from the best epoch,
    so an early stop is lifted by more `patience` or another `score`, and not by a greater length.

    `train.lock` in the work directory keeps a second training out. On a file system without `flock`, training
    either warns and goes on unguarded, or takes the file itself as the lock: delete it there after a kill.

    Loader workers outlive a signal, so that the last update can be saved. For SIGTERM this takes Linux and
    the `fork` or `spawn` start method.

    Args:
        config: As `read_config` gives it.
        resume: Go on from the work directory's `last.pth`, if there is one.
        allow_cpu: Train even though the machine has a GPU that PyTorch cannot use.
        archive: Frames that are open already, which stand in for the datasets' `root`.

    Returns:
        The path of the trained model.

    Raises:
        InputError: The config, the data or the work directory cannot be used, or training diverged.
    """
    folder = WorkDir(Path(config["work_dir"]))
    folder.protect(source_of(config, "load_from"))
    with folder.locked():
        # Before any model is built, so that absent data are named before gigabytes of LLaMA are downloaded.
        data = open_data({stage.label: stage.config for stage in _stages_with_weights(config)}, archive)
        records = {label: stage_data.records for label, stage_data in data.items()}
        steps = plan(config, Disk(records, _source_hashes(config), *folder.survey()), resume)
        if steps[-1].action is Action.SKIP:
            print_log(f"{folder.model} is finished, so there is nothing to train.", "current")
        elif steps[-1].action is Action.SAVE_UNTRAINED:
            _save_untrained(steps[-1].stage, folder.model)
        elif not allow_cpu and (gpu_fault := unusable_gpu()):
            raise ConfigError(f"{gpu_fault}; or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU.")
        else:
            _carry_out(steps, data, folder)
    return folder.model


def _stages_with_weights(config: Settings) -> list[Stage]:
    """The stages that the run trains, or has trained."""
    stages = stages_of(config)
    if source_of(config, "stage1.load_from"):
        stages = stages[-1:]
    return [stage for stage in stages if weightless_method(stage.config["model"]) is None]


def _source_hashes(config: Settings) -> dict[str, str]:
    sources = {key: source_of(config, key) for key in SOURCE_KEYS}
    return {key: file_hash(path) for key, path in sources.items() if path and path.is_file()}


def _carry_out(steps: list[Step], data: dict[str, StageData], folder: WorkDir) -> None:
    *first_steps, final_step = steps
    config = final_step.stage.config
    # Built first, so that a fault in stage 2 or in its LLaMA source shows before stage 1 has run for days.
    final = _prepare(final_step, data, folder, is_stage1=False)
    for step in first_steps:
        if step.action is Action.SAVE_UNTRAINED:
            _save_untrained(step.stage, folder.stage1)
        elif step.action is not Action.SKIP:
            first = _prepare(step, data, folder, is_stage1=True)
            first.register_hook(FinishTimeHook(later=final))
            first.finish(folder.last, folder.stage1)
    if first_steps and final_step.action is Action.START and not source_of(config, "stage1.load_from"):
        load_first_stage(final, folder.stage1)
    final.register_hook(FinishTimeHook())
    final.finish(folder.last, folder.model)


def _prepare(step: Step, data: dict[str, StageData], folder: WorkDir, is_stage1: bool) -> StageRunner:
    """A runner that has the state from which its stage goes on."""
    stage_data = data[step.stage.label]
    if step.action is Action.RESUME:
        runner = _resumed(step, stage_data, folder.last)
    else:
        runner = _started(step.stage, stage_data, is_stage1)
    records = stage_data.records
    if "val" in records and overlap(records["train"], records["val"]):
        runner.logger.warning(f"{runner.label}: the validation data overlap the training data.")
    return runner


def _resumed(step: Step, data: StageData, path: Path) -> StageRunner:
    checkpoint = read_checkpoint(path)
    highest_rate = checkpoint["training"].get("highest_rate") if is_fine_tuning(step.stage.config) else None
    runner = _runner(step.stage, data, checkpoint, highest_rate)
    runner.restore_progress(checkpoint, path)
    if step.ending:
        loop = runner.train_loop
        loop.stop_training = loop.iter < loop.max_iters
        runner.logger.info(
            f"{runner.label}: {step.ending.reason}, so no update is left; raise {step.ending.limit} to go on."
        )
        runner.save_progress(path)  # a change may have ended the stage, and the loop would save nothing
    return runner


def _started(stage: Stage, data: StageData, is_stage1: bool) -> StageRunner:
    config, path = stage.config, source_of(stage.config, "load_from")
    if path is None:
        runner = _runner(stage, data)
    else:
        source = read_checkpoint(path)
        highest_rate = fine_tuning_rate(stage, source["config"]) if is_fine_tuning(config) else None
        runner = _runner(stage, data, source, highest_rate)
        if is_stage1:
            load_first_stage(runner, path)
        else:
            load_whole_model(runner, source, path)
    if supplied_stage1 := source_of(config, "stage1.load_from"):
        load_first_stage(runner, supplied_stage1)
    if is_fine_tuning(config):
        # For stage 2 this is before stage 1 is tuned, so the model to beat is the whole of the given one.
        runner.keep_starting_weights()
    return runner


def _runner(
    stage: Stage, data: StageData, checkpoint: Settings | None = None, highest_rate: float | None = None
) -> StageRunner:
    """A runner with random weights. Its model has the constants of the `checkpoint` that it will load."""
    seed = (stage.config.get("randomness") or {}).get("seed", 0)
    require_count("randomness.seed", seed, least=0)
    torch.manual_seed(derive_seed(seed, "weights"))
    settings = stage.config["model"]
    method = build_method(with_constants(settings, checkpoint) if checkpoint else settings)
    return StageRunner(method, stage, data, highest_rate)


def _save_untrained(stage: Stage, result: Path) -> None:
    settings = stage.config["model"]
    method = build_method(settings)
    barrier()  # every rank has seen that the file is not there
    if is_main_process():
        write_checkpoint(result, method, stage.config, weights_of(method))
    barrier()
    print_log(f"{settings['type']} has no weights to train, and is saved as {result}.", "current")

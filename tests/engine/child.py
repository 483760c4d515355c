"""Runs `llmdiff` for the `launch` fixture, which gives it `JOB`. It notes what happens, and can fail on cue.

A cue is (stage, moment, update): a hook's method, or "saving NAME" for the middle of writing that file.
"""

import json
import multiprocessing
import os
import resource
import subprocess
import time
from pathlib import Path

import huggingface_hub
import torch

from openstl_llmdiff.cli import main
from openstl_llmdiff.engine.batches import SeededDataset
from openstl_llmdiff.engine.runner import NowcastRunner

job = globals()["JOB"]
call_hook, save, read = NowcastRunner.call_hook, torch.save, SeededDataset.__getitem__
now = {}


def note(kind, *values):
    with Path(job["notes"]).open("a") as file:
        print(json.dumps([kind, *values]), file=file)


def reach(moment):
    if job.get("cue") == (now["stage"], moment, now["update"]):
        if "file_limit" in job:
            resource.setrlimit(resource.RLIMIT_FSIZE, (job["file_limit"],) * 2)
        for number in job.get("signals", ()):
            # From outside, and to the loader's workers too, as terminals and schedulers send it.
            subprocess.run(
                ["sh", "-c", f"kill -{number:d} -{os.getpid()}"], start_new_session=True, check=True
            )
            time.sleep(0.1)


def call_hook_and_note(runner, moment, **arguments):
    now.update(stage=runner.label, update=runner.iter if runner.trains else 0)
    if moment == "after_train_iter":
        note("update", runner.label, runner.iter + 1)
        note("rate", runner.optim_wrapper.get_lr()["lr"][0])
        note("noise", torch.rand(()).item())
    if moment == "after_val_epoch":
        note("validation", arguments["metrics"]["forecast/mse"])
    reach(moment)
    call_hook(runner, moment, **arguments)


def save_in_halves(content, file, **options):
    if hasattr(file, "name"):  # ranks also pickle tensors into memory
        file.write(bytes(1000))
        file.flush()
        reach(f"saving {Path(file.name).name.split('.')[1]}")
        file.seek(0)
    save(content, file, **options)


def read_and_note(dataset, draw):
    if draw != (0, 0):  # the runner's trial
        note("draw", *draw)
    return read(dataset, draw)


def slow_hub(_repository, name):
    note("download", name)
    time.sleep(0.3)
    return Path(job["hub"]) / name


os.setsid()
os.environ.update(job.get("environment", {}), GLOO_SOCKET_IFNAME="lo")
output = os.open(job["output"], os.O_WRONLY | os.O_CREAT)
os.dup2(output, 1)
os.dup2(output, 2)
multiprocessing.set_start_method("fork", force=True)
torch.set_num_threads(job["threads"])
NowcastRunner.call_hook, torch.save, SeededDataset.__getitem__ = (
    call_hook_and_note,
    save_in_halves,
    read_and_note,
)
huggingface_hub.hf_hub_download = slow_hub
main(job["arguments"])

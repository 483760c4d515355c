"""Noticing a GPU that PyTorch cannot use, which would otherwise leave the work to the CPU in silence."""

import os
import subprocess

import torch

_QUERY_SECONDS = 20  # a driver that is not kept loaded takes some seconds to answer


def unusable_gpu() -> str | None:
    """Say why PyTorch cannot use this machine's NVIDIA GPU.

    Returns:
        The cause and its remedy, without a full stop. None if PyTorch can use a GPU, if there is none,
        or if `CUDA_VISIBLE_DEVICES` hides them all.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available() or visible in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "version mismatch" in answer.stdout + answer.stderr:
        return "The NVIDIA driver was updated since it was loaded, so PyTorch cannot use the GPU: reboot"
    if answer.returncode or not answer.stdout.strip():
        return None
    gpus = answer.stdout.strip().splitlines()
    gpu, _, driver = gpus[0].rpartition(", ")
    fault = f"This machine has a GPU ({gpu}, driver {driver}), but PyTorch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{fault} is built without CUDA: install a build with it"
    first_visible = (visible or "").partition(",")[0]
    if first_visible.isdecimal() and int(first_visible) >= len(gpus):
        return f"{fault} is given CUDA_VISIBLE_DEVICES={visible}: name a GPU below {len(gpus)}"
    return (
        f"{fault} cannot use it: it needs a driver for CUDA {torch.version.cuda}, "
        "so update the driver or install a PyTorch built for an older CUDA"
    )

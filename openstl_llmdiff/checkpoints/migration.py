"""Checkpoints of format 1, which release 0.2.0 wrote, as format 2.

Format 1 left its constants to the code. They are written out here, and must never follow a later default.
"""

from copy import deepcopy
from typing import Any

from openstl_llmdiff.checkpoints.paths import without_paths
from openstl_llmdiff.core.settings import Settings

_PRIOR = {
    "history": 4,
    "flow": {
        "levels": (8, 4, 2),
        "windows": ((10, 1.0), (40, 0.1), (160, 0.01)),
        "cells_per_sigma": 2.5,
        "fading": 0.7,
        "iterations": 2,
        "damping": 1e-3,
        "least_damping": 1e-9,
        "largest_update": 2.0,
    },
    "band_sigmas": (1, 2, 4, 8, 20),
    "trend_sigmas": (2, 6),
    "cells_per_sigma": 2.5,
    "saturation_pixels": 8,
    "motion_scale": 2,
    "frame_scale": 4,
    "band_scale": 20,
    "correction_unit": 0.05,
    "lead_gain_scale": 20,
}
_SAMPLING = {"sampler": "dpm++", "steps": 20, "members": 10, "seed": 0, "chunk": 10, "guidance": 1.0}
_LLMDIFF = {
    "diffusion": {
        "train_steps": 1000,
        "field_centre": 0.5,
        "linear_start": 1e-4,
        "linear_end": 0.02,
        "cosine_offset": 0.008,
        "cosine_cap": 0.999,
        "condition_dropout": 0.0,
        "null_condition": -1.0,
    },
    "sampling": _SAMPLING,
    "tile_overlap": 0.25,
}
_FAST = {
    "perturbation": {
        "band_sigmas": (0.6, 1.5, 4, 10),
        "shift_sigma": 8,
        "noise_unit": 0.1,
        "shift_unit": 3,
        "margin": 32,
        "filter_floor": 1e-4,
    },
    "matching": {"least_members": 4, "most_members": 24, "points": 48, "lattice": (1, 13, 19)},
    "scaling": {"coarse_sigma": 2, "coarse_noise": 0.02, "input_scale": 4, "initial_amplitude": 0.3},
}
_STEM = {"scales": (3, 2, 2), "convs": 2, "leak": 0.1}
_LEVELS = {"heads": 4, "dropout": 0.1, "pattern": "axial", "cross_pattern": "cross_1x1"}
_LSTM = {"width": 128, "layers": 4, "patch": 4}
_STRUCTURE = {
    "channels_per_norm_group": 4,
    "step_frequency_exponents": (-1, -3),
    "llama_output_epsilon": 1e-6,
    "gap_motion_frames": 4,
    "gap_filling_passes": 2,
    "pysteps_motion_frames": 4,
    "pysteps_wet_db": -10,
    "pysteps_dry_db": -15,
}

_CONSTANTS_OF_TYPE: dict[str, dict[str, Any]] = {
    "CorrectedExtrapolation": {"prior": _PRIOR, "tile_overlap": 0.25},
    "DeterministicNowcast": {"tile_overlap": 0.25},
    "Extrapolation": {"prior": _PRIOR},
    "FastLLMDiff": _LLMDIFF | _FAST,
    "LLMDiff": _LLMDIFF,
    "PystepsSTEPS": {"sampling": _SAMPLING},
    "CuboidDenoiser": {
        "stem": {"widths": (16, 32, 64), **_STEM},
        "levels": {"widths": (256, 512), "feed_forward": (1024, 1024), **_LEVELS},
    },
    "Earthformer": {
        "stem": {"widths": (16, 64, 128), **_STEM},
        "levels": {"widths": (128, 256), "feed_forward": (512, 1024), **_LEVELS},
        "global_vectors": 8,
    },
    "NowcastUNet": {"widths": (32, 64, 128, 256, 1024)},
    "OpenSTLConvLSTM": _LSTM,
    "OpenSTLE3DLSTM": _LSTM,
    "OpenSTLPredRNN": _LSTM,
    "OpenSTLSimVP": {"width": 64, "halvings": 1, "hidden": 256, "layers": 4},
    "Rainformer": {"width": 96, "heads": 3, "window": 9},
}


def from_format_1(checkpoint: Settings) -> dict[str, Any]:
    """The same checkpoint in format 2. Its `llama` records keep their folders, where the layers still are."""
    config = checkpoint["config"]
    dataset = (config.get("train_dataloader") or {}).get("dataset") or {}
    # The earliest files do not say whether data files were absent, so they count if they could be.
    partial_training = checkpoint.get("partial_training", dataset.get("allow_partial"))
    return {
        **checkpoint,
        "format_version": 2,
        "version": "0.2.0",
        "config": without_paths(config),
        "constants": {"shape": {"channels": 1}, "scale": checkpoint["scale"], **_constants(config["model"])},
        "structure": _STRUCTURE,
        "trained_on": {},
        "partial_training": bool(partial_training),
    }


def _constants(settings: Settings) -> dict[str, Any]:
    """What format 1 assumed wherever the settings of a method or network, or of its parts, are silent."""
    constants = deepcopy(_CONSTANTS_OF_TYPE.get(str(settings.get("type")), {}))
    for part in ("stage1", "network", "denoiser"):
        if isinstance(settings.get(part), dict):
            constants[part] = _constants(settings[part])
    return constants

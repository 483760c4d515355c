"""The few numbers that shape a tiled model's forecast and that no config can set.

A checkpoint records them and is refused if the code's differ. So a release that wants another value has to
make it a setting first, and cannot change a stored model in silence.
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.settings import Settings, first_difference

_DEFINED_AT = {
    "channels_per_norm_group": "models.norm:CHANNELS_PER_GROUP",
    "step_frequency_exponents": "models.denoiser:STEP_FREQUENCY_EXPONENTS",
    "llama_output_epsilon": "models.llama:RMS_EPSILON",
    "gap_motion_frames": "methods.gaps:MOTION_FRAMES",
    "gap_filling_passes": "methods.gaps:FILLING_PASSES",
    "pysteps_motion_frames": "methods.pysteps:MOTION_FRAMES",
    "pysteps_wet_db": "methods.pysteps:WET_DB",
    "pysteps_dry_db": "methods.pysteps:DRY_DB",
}


def present_structure() -> dict[str, Any]:
    """This release's value of each number, by name."""
    return {name: resolve_name(f"openstl_llmdiff.{where}") for name, where in _DEFINED_AT.items()}


def require_same_structure(stored: Settings, path: Path) -> None:
    """Raise a `CheckpointError` if the numbers `stored` in the file `path` are not this release's."""
    if difference := first_difference(present_structure(), stored, ignored=()):
        raise CheckpointError(
            f"{path} was made with {difference.key} = {difference.theirs}, and this code has "
            f"{difference.ours}: use the release that wrote it."
        )

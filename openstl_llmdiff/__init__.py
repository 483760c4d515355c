"""Radar nowcasting with LLMDiff.

Importing this makes its types known to mmengine. Everything else, torch included, loads on first use.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from openstl_llmdiff import registry
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.core.version import __version__

if TYPE_CHECKING:
    from openstl_llmdiff.checkpoints.loading import load_earthformer
    from openstl_llmdiff.engine.finetuning import finetune
    from openstl_llmdiff.evaluation.verification import score
    from openstl_llmdiff.inference import Nowcaster, load
    from openstl_llmdiff.radar.dataset import open_radar

_MODULE_OF = {
    "Nowcaster": "inference",
    "finetune": "engine.finetuning",
    "load": "inference",
    "load_earthformer": "checkpoints.loading",
    "open_radar": "radar.dataset",
    "score": "evaluation.verification",
}

__all__ = [
    "InputError",
    "Nowcaster",
    "__version__",
    "finetune",
    "load",
    "load_earthformer",
    "open_radar",
    "registry",
    "score",
]


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

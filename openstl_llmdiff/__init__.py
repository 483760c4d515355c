"""Radar nowcasting with LLMDiff. Importing this registers its parts with mmengine."""

from openstl_llmdiff.engine import load, load_earthformer
from openstl_llmdiff.errors import InputError
from openstl_llmdiff.evaluation import score

__all__ = ["InputError", "load", "load_earthformer", "score"]

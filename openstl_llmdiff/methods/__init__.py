"""Each method's loss and forecast on tensors."""

from openstl_llmdiff.methods.base import Method
from openstl_llmdiff.methods.deterministic import Deterministic
from openstl_llmdiff.methods.llmdiff.method import LLMDiff

__all__ = ["Deterministic", "LLMDiff", "Method"]

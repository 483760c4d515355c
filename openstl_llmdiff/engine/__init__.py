"""Training and testing on mmengine."""

from openstl_llmdiff.engine.config import read_config
from openstl_llmdiff.engine.testing import Test
from openstl_llmdiff.engine.training import train

__all__ = ["Test", "read_config", "train"]

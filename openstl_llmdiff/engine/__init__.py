"""Training and testing on mmengine.

`training.train` asks `plan` what to do with each stage, and a `StageRunner` does it in an `UpdateLoop`.
"""

from openstl_llmdiff.engine.config import read_config
from openstl_llmdiff.engine.testing import Test
from openstl_llmdiff.engine.training import train

__all__ = ["Test", "read_config", "train"]

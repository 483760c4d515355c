"""Training, testing and checkpoints on mmengine, and all that it needs mended."""

from openstl_llmdiff.engine import hooks, loop, progress, rates
from openstl_llmdiff.engine.config import read_config
from openstl_llmdiff.engine.loading import load, load_earthformer
from openstl_llmdiff.engine.testing import Test
from openstl_llmdiff.engine.training import train

__all__ = [
    "Test",
    "hooks",
    "load",
    "load_earthformer",
    "loop",
    "progress",
    "rates",
    "read_config",
    "train",
]

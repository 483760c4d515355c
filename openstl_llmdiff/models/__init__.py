"""Networks only. They take and return (B, T, C, H, W), and know nothing of runners or files."""

from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.blocks import Levels
from openstl_llmdiff.models.denoiser import Denoiser
from openstl_llmdiff.models.earthformer import Earthformer
from openstl_llmdiff.models.encoder import Stem
from openstl_llmdiff.models.llama import FrozenLlama, LlamaLayer
from openstl_llmdiff.models.norm import set_backend
from openstl_llmdiff.models.rainformer import Rainformer
from openstl_llmdiff.models.unet import UNet

__all__ = [
    "Denoiser",
    "Earthformer",
    "FrozenLlama",
    "Levels",
    "LlamaLayer",
    "Rainformer",
    "Shape",
    "Stem",
    "UNet",
    "set_backend",
]

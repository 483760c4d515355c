"""The operators that bound a nowcasting network's speed on a GPU, each in Triton and in plain PyTorch.

Triton is imported when a kernel first runs.
"""

from .attention import cuboid_attention, packed_cuboid_attention
from .backends import BACKENDS, is_real_gpu, resolve_backend
from .cuboids import Cuboids
from .feed_forward import linear_gelu
from .group_norm import group_norm_leaky_relu
from .layer_norm import add_layer_norm, patch_layer_norm
from .modulation import modulate

__all__ = [
    "BACKENDS",
    "Cuboids",
    "add_layer_norm",
    "cuboid_attention",
    "group_norm_leaky_relu",
    "is_real_gpu",
    "linear_gelu",
    "modulate",
    "packed_cuboid_attention",
    "patch_layer_norm",
    "resolve_backend",
]

"""The operators that bound a nowcasting network's speed on a GPU, each in Triton and in plain PyTorch.

Triton is imported when a kernel first runs.

The kernels take bf16, fp16 and fp32, follow autocast, and have first derivatives only. Their statistics are
fp32, and GroupNorm's follow Welford's method, which stays exact on large, mostly dry frames. A layer compiles
once for all batch sizes, with fixed tiles that were chosen from register counts.

Dropout is a hash of a seed that stays on the device, so no mask is stored and a CUDA graph redraws it. The
two backends draw different masks.

`torch.compile(fullgraph=True)` traces through attention, which is `torch.ops.llmdiff.cuboid_attention`. Under
it the other operators are plain PyTorch, which the compiler fuses itself.

Past these limits, the backend "auto" takes plain PyTorch, and "triton" refuses:

- Attention has heads of up to 128 channels, and up to 32 global keys. Cuboids of more than 64 tokens (32 in
  fp32) add gradients atomically, so they cannot train in deterministic mode. Outside the shipped configs,
  cuboids of 64 tokens and wide fp32 heads can spill registers.
- `group_norm_leaky_relu` and `modulate` take 2,048 channels, and the first 32 in a group.
- `add_layer_norm` and `patch_layer_norm` take 4,096 channels.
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

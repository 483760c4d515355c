"""Cuboid attention: a fused Triton kernel, and the same operator in plain PyTorch."""

from .attention import BACKENDS, cuboid_attention, packed_cuboid_attention, resolve_backend
from .cuboids import Cuboids

__all__ = ["BACKENDS", "Cuboids", "cuboid_attention", "packed_cuboid_attention", "resolve_backend"]

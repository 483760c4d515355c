"""The reference Earthformer, which tests and benchmarks compare with."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor, nn

from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models import Stem


def reference_module(name: str) -> ModuleType:
    """Imports a module of the `earthformer` package, such as "cuboid_transformer.cuboid_transformer"."""
    if "earthformer" not in sys.modules:
        spec = importlib.util.find_spec("earthformer")
        if spec is None:
            raise InputError(
                "The reference Earthformer is not installed. Run: pip install --no-deps earthformer==0.2.1"
            )
        # Its __init__ imports pkg_resources, which current setuptools lacks, so it is never executed.
        sys.modules["earthformer"] = importlib.util.module_from_spec(spec)
        # Its config module only names default folders, and makes one beside site-packages when imported.
        config = ModuleType("earthformer.config")
        vars(config)["cfg"] = SimpleNamespace(datasets_dir="")
        sys.modules[config.__name__] = config
    return importlib.import_module(f"earthformer.{name}")


def reference_model(
    shape: Shape,
    stem: Stem,
    widths: Sequence[int],
    pattern: str = "axial",
    cross: str = "cross_1x1",
    vectors: int = 8,
) -> nn.Module:
    """The reference with the settings of earthformer_sevir_v1.yaml, and no weight left at 0 or 1.

    Args:
        shape: The frames in and out.
        stem: The stages between pixels and tokens.
        widths: The channels of each level. The reference doubles the first.
        pattern: The self-attention pattern.
        cross: The cross-attention pattern.
        vectors: How many global vectors there are.
    """
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # from its use of meshgrid
        model = reference_module("cuboid_transformer.cuboid_transformer").CuboidTransformerModel(
            input_shape=(shape.observed, shape.height, shape.width, shape.channels),
            target_shape=(shape.predicted, shape.height, shape.width, shape.channels),
            base_units=widths[0],
            enc_depth=[1] * len(widths),
            dec_depth=[1] * len(widths),
            enc_attn_patterns=pattern,
            dec_self_attn_patterns=pattern,
            dec_cross_attn_patterns=cross,
            attn_drop=0.1,
            proj_drop=0.1,
            ffn_drop=0.1,
            num_global_vectors=vectors,
            use_dec_self_global=False,
            use_dec_cross_global=False,
            use_global_vector_ffn=False,
            use_global_self_attn=True,
            separate_global_qkv=True,
            ffn_activation="gelu",
            padding_type="zeros" if vectors else "ignore",
            pos_embed_type="t+h+w",
            z_init_method="zeros",
            checkpoint_level=0,
            initial_downsample_type="stack_conv",
            initial_downsample_stack_conv_num_layers=len(stem.widths),
            initial_downsample_stack_conv_dim_list=list(stem.widths),
            initial_downsample_stack_conv_downscale_list=list(stem.scales),
            initial_downsample_stack_conv_num_conv_list=[stem.convs] * len(stem.widths),
        )
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return model.eval()


def run_reference(model: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
    """On (B, T, C, H, W), where the reference has the channels last."""
    return model(frames.movedim(2, -1)).movedim(-1, 2)

"""Weights of the reference Earthformer, under our names."""

import re
from collections.abc import Mapping

from torch import Tensor

from openstl_llmdiff.core.shape import Shape

PUBLISHED_SHAPE = Shape(observed=13, predicted=12, height=384, width=384)

# Applied in order, each to the result of those before it.
_RENAMES = {
    r"^(module\.|torch_nn_module\.)+": "",
    r"^init_global_vectors": "encoder.vectors",
    r"^initial_encoder\.conv_block_list": "encoder.convs",
    r"^initial_encoder\.patch_merge_list": "encoder.merges",
    r"^enc_pos_embed": "encoder.position",
    r"^encoder\.blocks\.(\d+)\.0": r"encoder.blocks.\1",
    r"^encoder\.down_layers": "encoder.down",
    r"^encoder\.down_layer_global_proj": "encoder.vectors_down",
    r"^dec_pos_embed": "position",
    r"^z_proj": "query",
    r"^decoder\.self_blocks\.(\d+)\.0": r"blocks.\1",
    r"^decoder\.cross_blocks\.(\d+)\.0": r"cross.\1",
    r"^decoder\.upsample_layers": "up",
    r"^final_decoder\.upsample_list": "head_up",
    r"^final_decoder\.conv_block_list": "head_convs",
    r"^dec_final_proj": "out",
    r"\bT_embed\.weight": "frames",
    r"\bH_embed\.weight": "rows",
    r"\bW_embed\.weight": "columns",
    r"\battn_l\b": "attention",
    r"\bffn_l\b": "feed_forward",
    r"\bffn_1\b": "expand",
    r"\bffn_2\b": "reduce",
    r"\blayer_norm\b": "norm",
    r"\brelative_position_bias_table": "bias.table",
    r"\bproj\b": "out",
    r"\b(q|kv)_proj\b": r"\1",
    r"\bglobal_vec_norm\b": "globals.norm",
    r"\bl2g_q_net\b": "globals.token_q",
    r"\bl2g_global_kv_net\b": "globals.kv_for_tokens",
    r"\bg2l_global_q_net\b": "globals.q_for_tokens",
    r"\bg2l_(k|v)_net\b": r"globals.token_\1",
    r"\bg2g_global_qkv_net\b": "globals.qkv",
    r"\bglobal_proj\b": "globals.out",
}


def from_reference(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the state dict of the reference model, or of one of its blocks or layers."""
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.endswith("relative_position_index"):  # follows from the cuboid's size
            renamed[name] = tensor
    return renamed

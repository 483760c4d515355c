import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from openstl_llmdiff.core.errors import CheckpointError, InputError
from openstl_llmdiff.methods.networks.llama_layers import read_llama_layer
from openstl_llmdiff.models import FrozenLlama
from openstl_llmdiff.models.llama import LlamaBlock

SMOL = "HuggingFaceTB/SmolLM2-135M"


def by_hand(layer, x):
    """A LLaMA layer from its equations, in which every token sees every other."""
    w = {name.split(".")[-2]: weight.float() for name, weight in layer.weights.items()}
    size, eps = layer.settings["head_dim"], layer.settings["rms_norm_eps"]
    h = F.rms_norm(x, x.shape[-1:], w["input_layernorm"], eps)
    q, k, v = ((h @ w[f"{name}_proj"].T).unflatten(-1, (-1, size)).transpose(1, 2) for name in "qkv")
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    x = x + ((q @ k.mT / size**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2) @ w["o_proj"].T
    h = F.rms_norm(x, x.shape[-1:], w["post_attention_layernorm"], eps)
    return x + (F.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T


def test_the_hub_layer_has_the_published_weights_and_runs_unmasked_and_unrotated():
    from huggingface_hub import hf_hub_download

    layer = read_llama_layer(SMOL, 15)
    with safe_open(hf_hub_download(SMOL, "model.safetensors"), "pt") as file:
        for name, weight in layer.weights.items():
            assert torch.equal(weight, file.get_tensor(f"model.layers.15.{name}"))
    assert len(layer.weights) == 9
    tokens = torch.randn(2, 7, 576, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(FrozenLlama(layer)(tokens), by_hand(layer, tokens), rtol=1e-4, atol=1e-3)


def test_the_first_token_sees_the_last(tiny_llama):
    tokens = torch.randn(1, 5, 32, requires_grad=True)
    FrozenLlama(read_llama_layer(str(tiny_llama), 1))(tokens)[0, 0].sum().backward()
    assert tokens.grad[0, -1].abs().sum() > 0


def test_the_block_is_frozen_bf16_and_absent_from_the_state_dict(tiny_llama):
    block = LlamaBlock(8, read_llama_layer(str(tiny_llama), 1))
    assert {(w.dtype, w.requires_grad) for w in block.frozen.parameters()} == {(torch.bfloat16, False)}
    assert set(block.state_dict()) == {"before.weight", "before.bias", "after.weight", "after.bias"}
    dtypes = []
    block.frozen.layer.mlp.register_forward_hook(lambda _module, _args, out: dtypes.append(out.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        block(torch.randn(1, 2, 2, 2, 8)).float().square().sum().backward()
    assert dtypes == [torch.bfloat16]
    assert block.before.weight.grad.abs().sum() > 0


def test_whole_sharded_and_pickled_checkpoints_give_the_same_layer(save_llama, tiny_llama, tmp_path):
    sharded = save_llama(max_shard_size="20KB")
    index = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in index.items() if ".layers.1." in name}
    assert 1 < len(needed) < len(set(index.values()))
    for shard in set(index.values()) - needed:
        (sharded / shard).unlink()
    state = load_file(tiny_llama / "model.safetensors")
    shutil.copy(tiny_llama / "config.json", tmp_path)
    torch.save(state, tmp_path / "pytorch_model.bin")

    layers = [read_llama_layer(str(folder), 1) for folder in (tiny_llama, sharded, tmp_path)]
    assert len({layer.sha256 for layer in layers}) == 1
    for name, weight in layers[1].weights.items():  # layer 1, and not 10 or 11
        assert torch.equal(weight, state[f"model.layers.1.{name}"].bfloat16())

    (sharded / min(needed)).unlink()
    with pytest.raises(CheckpointError, match=f"lacks {min(needed)}"):
        read_llama_layer(str(sharded), 1)


@pytest.fixture
def hub(monkeypatch, tiny_llama, tmp_path):
    """A stand-in hub that serves the tiny LLaMA as tiny/llama. Returns the files it was asked for."""
    import huggingface_hub

    asked = []

    def download(repo, name):
        asked.append(name)
        if repo != "tiny/llama":
            raise RepositoryNotFoundError("404", response=mock.MagicMock())
        return tiny_llama / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("LLMDIFF_CACHE", str(tmp_path))
    return asked


def test_a_hub_layer_is_fetched_once_and_a_damaged_copy_is_refused(hub, tmp_path):
    first = read_llama_layer("tiny/llama", 3)
    hub.clear()
    assert read_llama_layer("tiny/llama", 3).sha256 == first.sha256
    assert hub == []
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-100] + bytes(100))
    with pytest.raises(CheckpointError, match="is damaged: delete it"):
        read_llama_layer("tiny/llama", 3)


FULL_DISK = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_the_cached_layer_has_the_permissions_of_any_new_file(hub, tmp_path):
    read_llama_layer("tiny/llama", 3)
    (cached,) = tmp_path.iterdir()
    (tmp_path / "plain").touch()
    assert cached.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_full_cache_is_named_and_keeps_no_half_layer(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", mock.Mock(side_effect=FULL_DISK))
    with pytest.raises(CheckpointError, match=r"cannot be cached in .*No space left"):
        read_llama_layer("tiny/llama", 3)
    assert list(tmp_path.glob("*.safetensors*")) == []


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (FULL_DISK, "The disk is full"),
        (RuntimeError(f"Data processing error: {FULL_DISK.strerror} (os error 28)"), "The disk is full"),
        (RuntimeError("CAS service error"), r"download of config\.json of tiny/llama failed .*CAS service"),
        (ConnectionResetError("reset by peer"), "download .* failed"),
        (LocalEntryNotFoundError("offline"), "the hub cannot be reached"),
    ],
)
def test_a_failed_download_is_not_blamed_on_the_name_or_the_files(hub, monkeypatch, error, message):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(CheckpointError, match=message):
        read_llama_layer("tiny/llama", 3)


def test_shards_in_the_hubs_cache_are_found_offline(save_llama, tiny_llama, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "hub" / "models--tiny--sharded"
    shutil.copytree(save_llama(max_shard_size="20KB"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("LLMDIFF_CACHE", str(tmp_path))
    assert read_llama_layer("tiny/sharded", 1).sha256 == read_llama_layer(str(tiny_llama), 1).sha256


@pytest.mark.parametrize(
    ("source", "layer", "message"),
    [
        ("tiny/lama", 0, "the hub did not serve its config.json"),
        ("/no/such/folder", 0, "neither a folder nor a hub name"),
        ("tiny/llama", 12, "has layers 0 to 11"),
        ("tiny/llama", -1, "at least 0"),
    ],
)
def test_a_wrong_name_or_layer_is_an_error(hub, source, layer, message):
    with pytest.raises(InputError, match=message):
        read_llama_layer(source, layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "not a LLaMA"),
        ({"quantization_config": {"bits": 4}}, "is quantised"),
        ({"intermediate_size": 64}, "has no mlp.gate_proj.weight of shape"),
        ({"attention_bias": True}, "has no self_attn.q_proj.bias"),
    ],
)
def test_a_checkpoint_that_is_not_what_it_should_be_is_an_error(tiny_llama, tmp_path, change, message):
    shutil.copy(tiny_llama / "model.safetensors", tmp_path)
    config = json.loads((tiny_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(CheckpointError, match=message):
        FrozenLlama(read_llama_layer(str(tmp_path), 0))


@pytest.mark.slow
def test_a_block_of_llama_7b_shape_loads_from_shards_and_passes_gradients(tmp_path):
    width, hidden = 4096, 11008
    shards = {
        "model-00001-of-00002.safetensors": {
            **{f"self_attn.{name}_proj.weight": (width, width) for name in "qkvo"},
            "self_attn.rotary_emb.inv_freq": (64,),
        },
        "model-00002-of-00002.safetensors": {
            "mlp.gate_proj.weight": (hidden, width),
            "mlp.up_proj.weight": (hidden, width),
            "mlp.down_proj.weight": (width, hidden),
            "input_layernorm.weight": (width,),
            "post_attention_layernorm.weight": (width,),
        },
    }
    index = {}
    for shard, shapes in shards.items():
        state = {
            f"model.layers.15.{name}": (0.02 * torch.randn(shape)).half() for name, shape in shapes.items()
        }
        save_file(state, tmp_path / shard)
        index |= dict.fromkeys(state, shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 32, **sizes})
    )

    block = LlamaBlock(512, read_llama_layer(str(tmp_path), 15))
    assert sum(weight.numel() for weight in block.frozen.parameters()) == 202_383_360
    block(torch.randn(1, 2, 4, 4, 512)).square().mean().backward()
    assert 0 < block.before.weight.grad.abs().sum() < torch.inf

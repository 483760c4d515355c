"""Layers whose work is shared out among kernels or folded away, against their textbook forms."""

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange

from openstl_llmdiff.methods.networks.llama_layers import read_llama_layer
from openstl_llmdiff.models import Denoiser, Earthformer, FrozenLlama, Levels, Shape, Stem, set_backend
from openstl_llmdiff.models.frames import ConvStack, Upsample


def output_and_gradients(result, *modules):
    weights = [weight for module in modules for weight in module.parameters()]
    return result, *torch.autograd.grad(result.sin().sum(), weights, allow_unused=True)


def textbook_stack(stack, images):
    conv, norm = stack.children()
    return F.leaky_relu(F.group_norm(conv(images), norm.num_groups, norm.weight, norm.bias), 0.1)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_head_is_upsampling_convolutions_norm_and_activation(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    up, stack = Upsample(3, 5, 2).to(device), ConvStack(5, 4, 1, 0.1).to(device)
    set_backend(stack, backend)
    images = torch.randn(1, 3, 2, 3, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = stack.after(up)(images.movedim(1, -1)[None])[0].movedim(-1, 1)
        expected = textbook_stack(stack, up.conv(F.interpolate(images, scale_factor=2)))
        torch.testing.assert_close(
            output_and_gradients(found, up, stack),
            output_and_gradients(expected, up, stack),
            atol=1e-4,
            rtol=1e-4,
        )


def test_the_denoisers_folded_biases_and_patches_change_nothing():
    torch.manual_seed(0)
    model = Denoiser(Shape(1, 2, 12, 6), Stem((4, 8), (3, 2)), Levels((8,), (8,))).double().eval()
    noisy, condition = torch.randn(2, 1, 2, 1, 12, 6).double()
    steps, memory = torch.tensor([300]), model.encode(noisy[:, :1])
    embedding = model.step(steps)[0]

    def modulated(modulation, images):
        scale, shift = modulation(embedding)
        return F.leaky_relu(images * scale[..., None, None] + shift[..., None, None], 0.1)

    def convolved(block, images):
        hidden = F.group_norm(block.first(images), block.norm.num_groups, block.norm.weight, block.norm.bias)
        return images + block.second(modulated(block.modulation, hidden))

    images, skips = model.enter(torch.cat([noisy, condition], 2)[0]), []
    for side, merge, block in zip(model.scales, model.merges, model.convs_down, strict=True):
        skips.append(images)
        patches = rearrange(images, "t c (h y) (w x) -> t h w (y x c)", y=side, x=side)
        images = convolved(block, merge(patches).movedim(-1, 1))
    tokens = model.position(model.to_tokens(images.movedim(1, -1)[None]))
    images = images + model.from_tokens(model.blocks_down[0](tokens, embedding[None], memory[0]))[0].movedim(
        -1, 1
    )
    for side, expand, block in reversed([*zip(model.scales, model.expands, model.convs_up, strict=True)]):
        patches = expand(convolved(block, images).movedim(1, -1))
        images = skips.pop() + rearrange(patches, "t h w (y x c) -> t c (h y) (w x)", y=side, x=side)
    expected = model.leave(modulated(model.modulation, images))
    torch.testing.assert_close(model(noisy, condition, steps, memory)[0], expected)


def test_grouped_heads_of_the_llama_layer_attend_as_in_transformers(tiny_llama):
    frozen = FrozenLlama(read_llama_layer(str(tiny_llama), 1))
    tokens = torch.randn(2, 5, frozen.width, generator=torch.Generator().manual_seed(0))
    found = frozen(tokens)
    frozen.layer.self_attn.config._attn_implementation = "eager"
    torch.testing.assert_close(found, frozen(tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_earthformer_compiles_and_keeps_its_gradients():
    torch.manual_seed(0)
    model = Earthformer(
        Shape(2, 2, 4, 4), Stem((4,), (2,), 1), Levels((8,), (8,), pattern="divided_st"), 0
    ).eval()
    frames = torch.rand(1, 2, 1, 4, 4)
    compiled = torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(*(output_and_gradients(run(frames), model) for run in (compiled, model)))

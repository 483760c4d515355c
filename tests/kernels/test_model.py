"""A small LLMDiff through the kernel and through the PyTorch path."""

from unittest import mock

import numpy as np
import pytest
import torch

from llmdiff_kernels import plain

LEVELS = {"dropout": 0.0, "heads": 1}  # the backends draw different masks, and the interpreter is slow
SMALL = {"stage1__network__levels": LEVELS, "denoiser__levels": LEVELS, "sampling__steps": 1}


def train_and_forecast(model):
    """The loss and gradients of one step, and then a forecast from the changed weights."""
    codes = torch.randint(
        255, (1, 5, 1, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    torch.manual_seed(0)
    loss = model.train()(*codes.to(model.device).split([3, 2], 1), ["storm"], mode="loss")["loss"]
    loss.backward()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    torch.optim.SGD(weights, lr=0.01).step()
    gradients = [weight.grad for weight in weights]
    return loss.item(), gradients, model.forecast(codes[0, :3, 0].numpy(), members=1)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.gpu)])
def test_llmdiff_trains_and_forecasts_alike_on_both_backends(
    make_model, kernel_device, precision, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    models = [make_model(attention=name, precision=precision, **SMALL) for name in ("torch", "triton")]
    exact_loss, exact_gradients, exact_forecast = train_and_forecast(models[0].to(kernel_device))
    with mock.patch.object(plain, "attend", side_effect=AssertionError("a layer left the kernel")):
        loss, gradients, forecast = train_and_forecast(models[1].to(kernel_device))

    # The LLaMA block rounds to bfloat16 at any precision, which magnifies small differences.
    tolerance = {"fp32": 5e-3, "bf16": 0.1}[precision]
    found, exact = (torch.cat([x.flatten() for x in parts]) for parts in (gradients, exact_gradients))
    assert loss == pytest.approx(exact_loss, rel=tolerance)
    assert (found - exact).norm() < tolerance * exact.norm()
    assert np.linalg.norm(forecast - exact_forecast) < tolerance * np.linalg.norm(exact_forecast)

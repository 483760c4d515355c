"""A whole LLMDiff through the Triton kernels: in the interpreter, and on a GPU."""

import json

import numpy as np
import pytest
import torch

from llmdiff_kernels import attention_op, plain_attention
from openstl_llmdiff.cli import main

NO_DROPOUT = {"stage1__network__levels__dropout": 0.0, "denoiser__levels__dropout": 0.0}
SMALL = {"shape__height": 8, "shape__width": 16, "sampling__steps": 2, "draws": 1, "precision": "fp32"}


def step_and_forecast(model):
    """The gradients of both stages, and a forecast after one update."""
    frames = torch.randint(
        255, (1, 5, 1, 8, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    batch = frames[:, :3].to(model.device), frames[:, 3:].to(model.device), ["a"]
    torch.manual_seed(0)
    model.train()(*batch, mode="loss")["loss"].backward()
    model.stage1.requires_grad_()(*batch, mode="loss")["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return gradients, model.forecast(frames[0, :3, 0], members=1)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_kernel_trains_and_forecasts_as_the_pytorch_path_does(make_model, monkeypatch, device):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton runs compiled here, not in its interpreter")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with monkeypatch.context() as patch:
            patch.delattr(attention_op, "attend")
            gradients, forecast = step_and_forecast(
                make_model(attention="torch", **SMALL, **NO_DROPOUT).to(device)
            )
        monkeypatch.delattr(plain_attention, "attend")
        fused = make_model(attention="triton" if device == "cpu" else "auto", **SMALL, **NO_DROPOUT).to(
            device
        )
        fused_gradients, fused_forecast = step_and_forecast(fused)
    assert "cuboid attention: triton" in fused.describe()
    torch.testing.assert_close(fused_gradients, gradients, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(fused_forecast, forecast, atol=0.01)


@pytest.mark.gpu
def test_the_backends_agree_in_bf16(make_model):
    settings = {**SMALL, **NO_DROPOUT, "precision": "bf16"}
    results = [
        step_and_forecast(make_model(attention=name, **settings).cuda()) for name in ("torch", "triton")
    ]
    gradients = [torch.cat([gradient.flatten() for gradient in found.values()]) for found, _ in results]
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()
    assert np.linalg.norm(results[1][1] - results[0][1]) < 0.1 * np.linalg.norm(results[0][1])


@pytest.mark.gpu
def test_the_commands_train_resume_and_test_in_bf16_through_the_kernel(tiny_config, tmp_path, capsys):
    shared = [str(tiny_config), "--work-dir", str(tmp_path)]
    main(["train", *shared])
    main(
        [
            "train",
            *shared,
            "--resume",
            "--cfg-options",
            "train_cfg.max_epochs=3",
            "stage1.train_cfg.max_epochs=2",
        ]
    )
    main(["test", *shared, "--ensemble", "--out", str(tmp_path / "scores.json")])
    assert "in bf16; cuboid attention: triton" in capsys.readouterr().out
    assert 0 < json.loads((tmp_path / "scores.json").read_text())["forecast"]["crps"] < 1

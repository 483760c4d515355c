"""Muon for convolutions (Jordan et al., 2024), which trains small networks in fewer updates than AdamW."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The quintic Newton-Schulz iteration of Muon's authors. Five steps bring singular values to about 0.7..1.2.
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5
# The root mean square of a typical update of AdamW at a rate of 1, so that both can share one schedule.
ADAMW_UPDATE = 0.2
# Narrower convolutions are output layers, whose channels must be free to change by different amounts.
LEAST_CHANNELS = 16


class ConvMuon(torch.optim.Optimizer):
    """Orthogonalised momentum for the kernels of hidden convolutions, and Adam for all other weights.

    `torch.optim.Muon` takes only matrices, and works in bf16, which is slow on most CPUs.

    Args:
        params: The weights, or groups of them.
        lr: The learning rate of the kernels.
        adam_share: The rate of the other weights, as a share of that.
        momentum: The kernels' Nesterov momentum.
        betas: Adam's.
        weight_decay: Decoupled, and only for the kernels.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        adam_share: float = 0.5,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.05,
    ) -> None:
        options = {"adam_share": adam_share, "momentum": momentum, "betas": betas}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                is_hidden_kernel = weight.ndim == 4 and len(weight) >= LEAST_CHANNELS
                update = _muon_update if is_hidden_kernel else _adam_update
                update(weight, weight.grad, self.state[weight], group)


def _muon_update(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state["mean"] = torch.zeros_like(weight)
    state["mean"].lerp_(gradient, 1 - group["momentum"])
    direction = orthogonalised(gradient.lerp(state["mean"], group["momentum"]).flatten(1))
    size = ADAMW_UPDATE * max(direction.shape) ** 0.5
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.sub_(direction.reshape(weight.shape), alpha=group["lr"] * size)


def _adam_update(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
    state["step"] += 1
    first_beta, second_beta = group["betas"]
    state["mean"].lerp_(gradient, 1 - first_beta)
    state["square"].lerp_(gradient.square(), 1 - second_beta)
    root = (state["square"] / (1 - second_beta ** state["step"])).sqrt_().add_(1e-8)
    rate = group["lr"] * group["adam_share"] / (1 - first_beta ** state["step"])
    weight.addcdiv_(state["mean"], root, value=-rate)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix

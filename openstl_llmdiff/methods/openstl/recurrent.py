"""OpenSTL's recurrent networks with their own losses, written out here to leave out missing pixels.

The loss is the mean squared error of every next frame, observed ones too. E3D-LSTM adds the mean absolute
error, and PhyDNet sums over frames and adds its filters' moment loss. OpenSTL's Lightning method for PhyDNet
trains on the error between that loss and the frames, which we do not follow.

A forecast comes from the observed frames alone: where OpenSTL passes the truth, the network gets zeros.
"""

import io
from contextlib import redirect_stdout
from types import SimpleNamespace

import torch
from einops import rearrange
from torch import Tensor

from llmdiff_kernels.patches import fold_patches, unfold_patches
from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.base import masked_mse
from openstl_llmdiff.methods.openstl.package import import_openstl, require_divisible
from openstl_llmdiff.methods.openstl.teacher_forcing import Recurrent


def _options(shape: Shape, patch: int) -> SimpleNamespace:
    """What OpenSTL's networks read from an experiment's flat config."""
    require_divisible(shape, patch)
    return SimpleNamespace(
        in_shape=(shape.observed, shape.channels, shape.height, shape.width),
        pre_seq_length=shape.observed,
        aft_seq_length=shape.predicted,
        patch_size=patch,
        filter_size=5,
        stride=1,
        layer_norm=0,
        reverse_scheduled_sampling=0,
        device="cpu",  # where PhyDNet makes its empty state, before it moves that to the input's device
    )


class _StackedLSTM(Recurrent):
    """`layers` cells of `width` channels, on patches of `patch` x `patch` pixels."""

    openstl_name: str

    def __init__(self, shape: Settings, width: int = 128, layers: int = 4, patch: int = 4) -> None:
        super().__init__(shape)
        for name, value in ("width", width), ("layers", layers), ("patch", patch):
            require_count(f"network.{name}", value)
        self.patch = patch
        make = getattr(import_openstl("models"), self.openstl_name)
        self.model = make(layers, [width] * layers, _options(self.shape, patch))

    def next_frames(self, frames: Tensor, teacher_forcing: float) -> Tensor:
        patches = fold_patches(rearrange(frames, "b t c h w -> b t h w c"), self.patch)
        forced = patches.new_zeros(len(frames), self.shape.predicted - 1, 1, 1, 1)
        if teacher_forcing:
            forced.bernoulli_(teacher_forcing)
        estimate, _ = self.model(patches, forced, return_loss=False)
        return rearrange(unfold_patches(estimate, self.patch), "b t h w c -> b t c h w")

    def error(self, estimate: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
        return masked_mse(estimate, wanted, valid)


class ConvLSTM(_StackedLSTM):
    """ConvLSTM (Shi et al., 2015)."""

    openstl_name = "ConvLSTM_Model"


class PredRNN(_StackedLSTM):
    """PredRNN (Wang et al., 2017)."""

    openstl_name = "PredRNN_Model"


class E3DLSTM(_StackedLSTM):
    """E3D-LSTM (Wang et al., 2019)."""

    openstl_name = "E3DLSTM_Model"

    def error(self, estimate: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
        """The mean squared error plus the mean absolute error."""
        absolute = torch.where(valid, estimate.float() - wanted, 0).abs()
        valid_pixels = valid.flatten(1).sum(1).clamp(min=1)
        mae = (absolute.flatten(1).sum(1) / valid_pixels).mean()
        return masked_mse(estimate, wanted, valid) + mae


class PhyDNet(Recurrent):
    """PhyDNet (Le Guen and Thome, 2020), whose widths OpenSTL fixes."""

    def __init__(self, shape: Settings) -> None:
        super().__init__(shape)
        with redirect_stdout(io.StringIO()):  # it prints its layers
            self.model = import_openstl("models").PhyDNet_Model(_options(self.shape, patch=4))

    def next_frames(self, frames: Tensor, teacher_forcing: float) -> Tensor:
        """Estimate each next frame. Teacher forcing holds for all frames or for none."""
        forced = teacher_forcing > 0 and torch.rand(()) < teacher_forcing
        estimates: list[Tensor] = []
        for time in range(frames.shape[1] - 1):
            frame = frames[:, time] if forced or time < self.shape.observed else estimates[-1]
            _, _, estimate, _, _ = self.model.encoder(frame, first_timestep=time == 0)
            estimates.append(estimate)
        return torch.stack(estimates, dim=1)

    def error(self, estimate: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
        """The sum of the frames' errors, and of how far each filter is from one partial derivative."""
        filters = self.model.phycell.cell_list[0].F.conv1.weight
        moments = rearrange(self.model.k2m(filters.double()).float(), "out c h w -> c out (h w)")
        derivatives = torch.eye(len(filters), device=filters.device)
        physics = (moments - derivatives).square().mean((1, 2)).sum()
        return estimate.shape[1] * masked_mse(estimate, wanted, valid) + physics

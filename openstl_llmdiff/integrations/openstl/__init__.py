"""Our methods and our SEVIR dataset in OpenSTL's experiments. `register` lists the settings."""

from openstl_llmdiff.integrations.openstl.dataset import OpenSTLSEVIR
from openstl_llmdiff.methods.openstl import import_openstl

__all__ = ["OpenSTLSEVIR", "register"]


def register() -> None:
    """Add "earthformer" and "llmdiff" to OpenSTL's `method_maps`.

    The shape comes from OpenSTL's `in_shape`, `pre_seq_length` and `aft_seq_length`, and the optimiser and
    schedule from `opt`, `sched` and their options. There is no moving average of the weights, and no early
    stop. The methods also read these settings:

    - `network`: Those of Earthformer, or of another registered `type`. For "llmdiff" it is stage 1. The
      default has the published sizes.
    - `denoiser`, `diffusion`, `sampling`, `validation`, `draws`, `attention` and `precision`: As under
      `model` in our configs. The defaults are those of `sevir/llmdiff.py`, with SmolLM2-135M.
    - `value_range`: The loader's `[low, high]`, each a number or a list with one for each channel. It is
      mapped to 0..1, and forecasts stay within it. By default, one pass over the training data finds it.
    - `stage1_epoch`: How many of the `epoch` epochs train stage 1, by default half.
    - `stage1_lr`: Stage 1's learning rate, by default `lr`, which is stage 2's.
    - `stage1_ckpt`: A .ckpt of either method to take stage 1 and the value range from. All epochs then train
      stage 2.
    - `clip_grad`: A limit on the gradient's norm.

    `train_loss` is on 0..1. `val_loss` and the test scores are of the ensemble mean, on the loader's values.
    `experiment.method.ensemble(batch_x)` gives the members, (B, M, T, C, H, W).

    Stage 1 is frozen with the weights of the best checkpoint so far, and from then on only stage 2's compete
    for the best. A fit resumes in either stage. OpenSTL copies `best.ckpt` one validation late, and again
    after a test. Testing a checkpoint from before stage 2 scores stage 1 alone, with a warning.
    """
    methods = import_openstl("methods")
    # These derive from OpenSTL's base class, which follows one of Lightning's two packages by its commit.
    from openstl_llmdiff.integrations.openstl.adapter import EarthformerMethod
    from openstl_llmdiff.integrations.openstl.two_stages import LLMDiffMethod

    methods.method_maps.update(earthformer=EarthformerMethod, llmdiff=LLMDiffMethod)

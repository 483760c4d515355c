# LLMDiff on the residual of stage 1, with v prediction and 20 steps of DPM-Solver++.
_base_ = "earthformer.py"

model = dict(
    type="LLMDiff",
    stage1=dict(type="DeterministicNowcast", network=_base_.model.pop("network")),
    denoiser=dict(
        type="CuboidDenoiser",
        stem=dict(widths=[8, 16, 24], scales=[2, 2, 2], convs=1),
        levels=dict(widths=[32, 64], feed_forward=[64, 128], heads=4, dropout=0.0, pattern="axial"),
        llama=dict(source="HuggingFaceTB/SmolLM2-135M", layer=15),
    ),
    diffusion=dict(target="residual", unit=0.25, prediction="v", schedule="cosine"),
    draws=2,
    sampling=dict(sampler="dpm++", steps=20, members=8, seed=0, chunk=8),
    validation=dict(members=4, steps=10),
)

# The top level trains stage 2, and `stage1` holds what differs for stage 1.
train_cfg = dict(max_epochs=3)
val_dataloader = dict(dataset=dict(subset=16))
custom_hooks = [_base_.custom_hooks[0], dict(_base_.custom_hooks[1], score="forecast/crps")]
stage1 = dict(
    load_from=None,
    train_cfg=dict(max_epochs=_base_.train_cfg.max_epochs),
    val_dataloader=dict(dataset=dict(subset=None)),
    custom_hooks=_base_.custom_hooks,
)

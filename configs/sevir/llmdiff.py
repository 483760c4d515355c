# LLMDiff on the residual of stage 1, with v prediction and 20 steps of DPM-Solver++.
_base_ = "earthformer.py"

model = dict(
    type="LLMDiff",
    stage1=dict(type="DeterministicNowcast", network=_base_.model.pop("network")),
    denoiser=dict(
        type="CuboidDenoiser",
        stem=dict(widths=[16, 32, 64], scales=[3, 2, 2], convs=2),
        levels=dict(widths=[256, 512], feed_forward=[1024, 1024], heads=4, dropout=0.1, pattern="axial"),
        llama=dict(source="huggyllama/llama-7b", layer=15),  # these weights have a non-commercial licence
    ),
    diffusion=dict(target="residual", unit=0.25, prediction="v", schedule="cosine"),
    sampling=dict(sampler="dpm++", steps=20, members=10, seed=0, chunk=10),
    validation=dict(members=4, steps=10),
)

# The top level trains stage 2, and `stage1` holds what differs for stage 1.
optim_wrapper = dict(optimizer=dict(lr=2e-4))
val_dataloader = dict(dataset=dict(subset=256))
custom_hooks = [_base_.custom_hooks[0], dict(_base_.custom_hooks[1], score="forecast/crps")]
stage1 = dict(
    load_from=None,
    optim_wrapper=dict(optimizer=dict(lr=_base_.optim_wrapper.optimizer.lr)),
    val_dataloader=dict(dataset=dict(subset=None)),
    custom_hooks=_base_.custom_hooks,
)

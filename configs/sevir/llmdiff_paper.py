# LLMDiff as the paper prints it: noise prediction on the whole field, and 1,000 steps of DDPM.
_base_ = "llmdiff.py"

model = dict(
    diffusion=dict(target="field", unit=0.5, prediction="epsilon", schedule="linear"),
    sampling=dict(sampler="ddpm", steps=1000),
    validation=dict(steps=50),
)

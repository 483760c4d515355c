# Table 3's "+ diffusion": LLMDiff without the LLaMA block.
_base_ = "llmdiff.py"

model = dict(denoiser=dict(llama=None))

# LLMDiff on SEVIR-LR, which is made from the full files as they are read: every second frame, and the
# maximum of each 3 x 3 block.
_base_ = "../sevir/llmdiff.py"

model = dict(
    shape=dict(observed=7, predicted=6, height=128, width=128),
    scale=dict(minutes=10, pixel_km=3),
    stage1=dict(network=dict(stem=dict(scales=[1, 2, 2]))),
    denoiser=dict(stem=dict(scales=[1, 2, 2]), llama=dict(source="HuggingFaceTB/SmolLM2-135M")),
)

data = dict(observed=7, predicted=6, stride=6, frame_step=2, pool=3)
train_dataloader = dict(batch_size=8, dataset=data)
val_dataloader = dict(batch_size=8, dataset=data)
test_dataloader = dict(batch_size=8, dataset=data)
del data

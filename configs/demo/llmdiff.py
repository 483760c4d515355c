# A tiny LLMDiff for the synthetic storms that `llmdiff demo` generates.
_base_ = "../radar_mini/llmdiff.py"

work_dir = "work_dirs/demo"

model = dict(
    shape=dict(height=32, width=32),
    scale=dict(quantity="vil"),
    sampling=dict(steps=10, chunk=32),
)

data = dict(root="work_dirs/demo/data", split_by="date")
# The storms share a prevailing wind, which a short run learns sooner without flips.
train_dataloader = dict(batch_size=8, dataset=dict(data, augment=False))
val_dataloader = dict(batch_size=8, dataset=data)
test_dataloader = dict(batch_size=8, dataset=data)
del data

train_cfg = dict(total_batch=8, max_epochs=1)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
stage1 = dict(train_cfg=dict(max_epochs=5))

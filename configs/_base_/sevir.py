_base_ = "recipe.py"

model = dict(
    shape=dict(observed=13, predicted=12, height=384, width=384),
    scale=dict(quantity="vil", minutes=5, pixel_km=1),
    attention="auto",  # or "triton" or "torch"
    precision="auto",  # or "bf16" or "fp32"
)

data = dict(type="SEVIRDataset", root="data/sevir", observed=13, predicted=12, stride=12)
train_dataloader = dict(batch_size=2, num_workers=4, dataset=dict(data, split="train", augment=True))
val_dataloader = dict(batch_size=2, num_workers=4, dataset=dict(data, split="val", subset=None))
test_dataloader = dict(batch_size=2, num_workers=4, dataset=dict(data, split="test"))
del data

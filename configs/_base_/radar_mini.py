# The data root is the folder above train/, val/ and test/. The recipe is cut to fit two CPU cores.
_base_ = "sevir.py"

model = dict(
    shape=dict(observed=4, predicted=4, height=64, width=64),
    scale=dict(quantity="rain_rate", minutes=10, pixel_km=2),
)

data = dict(root="data/radar-mini", split_by="folder", observed=4, predicted=4, stride=8)
train_dataloader = dict(batch_size=4, num_workers=0, dataset=data)
val_dataloader = dict(batch_size=4, num_workers=0, dataset=data)
test_dataloader = dict(batch_size=4, num_workers=0, dataset=data)
del data

train_cfg = dict(total_batch=4, max_epochs=14)
optim_wrapper = dict(
    optimizer=dict(lr=1.5e-3, betas=(0.9, 0.99), weight_decay=0.01),
    constructor="PositionRateConstructor",
    paramwise_cfg=dict(position_lr_mult=20),
)
param_scheduler = dict(warmup=0.05)

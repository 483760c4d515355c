# ruff: noqa: C408
# The run whose progress 0.2.0 saved in last.pth: 3 updates an epoch, stopped after the fourth.
_base_ = "{{$LLMDIFF_CONFIGS:}}/_base_/radar_mini.py"

model = dict(
    type="DeterministicNowcast",
    network=dict(type="NowcastUNet", widths=[2, 4]),
    shape=dict(observed=3, predicted=2, height=16, width=16),
    scale=dict(quantity="vil"),
)
data = dict(root="storms", split_by="date", observed=3, predicted=2)
train_dataloader = dict(dataset=data)
val_dataloader = dict(dataset=data)
train_cfg = dict(max_epochs=3)
# A large epsilon keeps Adam from magnifying the rounding in gradients that are nearly zero.
optim_wrapper = dict(optimizer=dict(lr=0.02, eps=1e-3))
checkpoint_minutes = 0

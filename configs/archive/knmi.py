# KNMI's 5-minute files, averaged to 2 km. For your own radar, change the scale, the root and the times.
_base_ = "{{$LLMDIFF_CONFIGS:..}}/radar_mini/llmdiff_fast.py"

model = dict(scale=dict(quantity="rain_rate", minutes=5, pixel_km=2))
data = dict(_delete_=True, type="ArchiveDataset", root="data/knmi", scale=model["scale"], size=64)
data.update(observed=4, predicted=4, val_from="2010-08-26 04:10", test_from="2010-08-26 04:50")
train_dataloader = dict(dataset=dict(data, split="train", augment=True, crops=16))
val_dataloader = dict(dataset=dict(data, split="val"))
test_dataloader = dict(dataset=dict(data, split="test"))
del data

# The shipped model. The data root is the folder above train/ and val/.
default_scope = "openstl_llmdiff"
scene = dict()
model = dict(type="RainNowcast", scene=scene, network=dict(widths=[32, 48, 64, 96]))

data = dict(type="CompositeDataset", root="data/radar-days", scene=scene)
train_dataloader = dict(
    batch_size=6,
    num_workers=0,
    dataset=dict(
        data,
        split="train",
        samples=3000,
        # Italy has most of the hours, so the other countries weigh more than theirs.
        sources=[
            dict(files="train/italy-north_*.nc", weight=23),
            dict(files="train/italy-south_*.nc", weight=15),
            dict(files="train/italy-centre_*.nc", weight=10),
            dict(files="train/italy-centre_*.nc", weight=2, coarsen=3),
            dict(files="train/italy_*.nc", weight=7),
            dict(files="train/usa_*.nc", weight=15),
            dict(files="train/usa_*.nc", weight=2, coarsen=2),
            dict(files="train/netherlands_2010*.nc", weight=5),
            dict(files="train/netherlands_2021*.nc", weight=6),
            dict(files="train/europe_*.nc", weight=15),
        ],
        augment=dict(
            turn=True, intensity=0.45, zoom=0.33, stretch=0.15, tempo=0.22, lost_radar=0.15, lost_frames=0.08
        ),
    ),
)
val_dataloader = dict(
    batch_size=6,
    num_workers=0,
    dataset=dict(
        data,
        split="val",
        samples=180,
        horizon=120,
        sources=[
            dict(files="val/italy-north_*.nc", weight=3),
            dict(files="val/italy-centre_*.nc", weight=2),
            dict(files="val/netherlands_*.nc", weight=1),
            dict(files="val/usa_*.nc", weight=2),
        ],
    ),
)
del data, scene

train_cfg = dict(type="UpdateLoop", total_batch=6, max_epochs=80, max_iters=None, val_interval=4)
optim_wrapper = dict(
    optimizer=dict(type="ConvMuon", lr=3e-3, adam_share=0.4, weight_decay=0.1),
    clip_grad=dict(max_norm=0.5),
)
param_scheduler = dict(type="WarmupCosineLR", warmup=0.005, by_epoch=False)
custom_hooks = [dict(type="WeightAverageHook", decay=0.9995)]
randomness = dict(seed=0)

val_cfg = dict()
val_evaluator = [dict(type="LossMetric")]

data_terms = dict(
    licence="CC BY-SA 4.0",
    credit="Radar-DPC (Dipartimento della Protezione Civile), NOAA MRMS, KNMI and EUMETNET OPERA",
)

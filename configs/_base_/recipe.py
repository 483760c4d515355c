# The paper's training recipe (its section 4.3), as it applies to a deterministic model.
default_scope = "openstl_llmdiff"  # our types, even where another package has registered the same name

train_cfg = dict(type="UpdateLoop", total_batch=64, max_epochs=100, max_iters=None, val_interval=1)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-3, betas=(0.9, 0.999), weight_decay=1e-5, fused=True),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type="WarmupCosineLR", warmup=0.2, by_epoch=False)
custom_hooks = [
    dict(type="WeightAverageHook", decay=0.999),
    dict(type="BestWeightsHook", score="forecast/mse", patience=20),
]
randomness = dict(seed=0)

val_cfg = dict()
test_cfg = dict()
val_evaluator = [dict(type="CSIMetric"), dict(type="MSEMetric"), dict(type="CRPSMetric")]
test_evaluator = [dict(type="VerificationMetric")]

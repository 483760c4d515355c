# Table 2's E3D-LSTM, from an installed OpenSTL (docs/openstl.md), with its Moving MNIST settings but for
# the patch. It attends from every patch to all earlier ones, so memory falls with the patch's fourth power.
# At a patch of 4, the last step's attention matrix would take 33 GB for each layer and sample.
_base_ = "../_base_/sevir.py"

model = dict(type="DeterministicNowcast", network=dict(type="OpenSTLE3DLSTM", width=128, layers=4, patch=16))

train_dataloader = dict(batch_size=1)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
custom_hooks = [*_base_.custom_hooks, dict(type="TeacherForcingHook", updates=50_000)]

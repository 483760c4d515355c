# The rain model with a layer of cuboid attention on its coarsest level.
_base_ = "rain.py"

model = dict(network=dict(heads=4))

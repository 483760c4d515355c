# The rain model with cuboid attention and then the paper's frozen block, which needs a download.
_base_ = "rain_attention.py"

model = dict(network=dict(llama=dict(source="HuggingFaceTB/SmolLM2-135M", layer=15)))

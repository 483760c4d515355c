# Table 3's "+ LLaMA": Earthformer with the frozen block on its coarsest memory, and no diffusion.
_base_ = "earthformer.py"

model = dict(network=dict(llama=dict(source="HuggingFaceTB/SmolLM2-135M", layer=15)))

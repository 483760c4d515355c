# Table 3's "+ LLaMA": Earthformer with the frozen block on its coarsest memory, and no diffusion.
_base_ = "earthformer.py"

model = dict(network=dict(llama=dict(source="huggyllama/llama-7b", layer=15)))  # a non-commercial licence

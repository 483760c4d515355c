# Earthformer in its published SEVIR shape: stage 1, and the first row of the paper's Table 3.
_base_ = "../_base_/sevir.py"

model = dict(
    type="DeterministicNowcast",
    network=dict(
        type="Earthformer",
        stem=dict(widths=[16, 64, 128], scales=[3, 2, 2], convs=2),
        levels=dict(widths=[128, 256], feed_forward=[512, 1024], heads=4, dropout=0.1, pattern="axial"),
        global_vectors=8,
    ),
)

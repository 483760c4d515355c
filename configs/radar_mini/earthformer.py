# A small Earthformer: stage 1, and the first row of the paper's Table 3.
_base_ = "../_base_/radar_mini.py"

model = dict(
    type="DeterministicNowcast",
    network=dict(
        type="Earthformer",
        stem=dict(widths=[8, 16, 32], scales=[2, 2, 2], convs=1),
        levels=dict(
            widths=[32, 64],
            feed_forward=[64, 128],
            heads=4,
            dropout=0.0,
            pattern="video_swin_4x4",
            cross_pattern="cross_2x2",
        ),
        global_vectors=0,
    ),
)

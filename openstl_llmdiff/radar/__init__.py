"""From radar files and arrays to rain on a known grid, without torch.

`formats` opens one file as a `Radar`: a `Grid`, and `Frame`s that are read on demand. `opening` joins the
files of an archive, and `feed` the newest of a live folder. `observe` then picks what a method needs.
"""

"""The data benchmark: SEVIR's windows beside the reference loader, and services' files beside pysteps."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from openstl_llmdiff.benchmarks.contest import SHAPES, chosen, contest, require_close
from openstl_llmdiff.benchmarks.reading import PRODUCTS, compare_reading
from openstl_llmdiff.benchmarks.reference import reference_module
from openstl_llmdiff.benchmarks.report import OURS, REFERENCE, Options, Result
from openstl_llmdiff.core.scale import to_unit
from openstl_llmdiff.data import SEVIRDataset, write_storms

EVENTS = 8
STORED = {"SEVIR": (49, 12), "SEVIR-LR": (25, 6), "240x176": (33, 8)}  # An event's frames, and the stride.


def run(options: Options) -> Iterator[list[Result]]:
    """The results of each size of SEVIR, and then of each service's format. Files are in the page cache."""
    for case in chosen(SHAPES, options):
        with TemporaryDirectory() as root:
            yield _compare(case, Path(root), options)
    for case in chosen(PRODUCTS, options):
        with TemporaryDirectory() as folder:
            yield compare_reading(case, Path(folder), options)


def _compare(case: str, root: Path, options: Options) -> list[Result]:
    shape, (frames, stride) = SHAPES[case], STORED[case]
    write_storms(root, {"train": EVENTS}, frames=frames, size=(shape.height, shape.width))
    ours = SEVIRDataset(root, "train", shape.observed, shape.predicted, stride)
    theirs = reference_module("datasets.sevir.sevir_dataloader").SEVIRDataLoader(
        data_types=["vil"],
        seq_len=shape.observed + shape.predicted,
        raw_seq_len=frames,
        stride=stride,
        layout="NTCHW",
        sevir_catalog=str(root / "CATALOG.csv"),
        sevir_data_dir=str(root / "data"),
    )
    window = to_unit(torch.cat([ours[4]["observed"], ours[4]["target"]]))
    require_close(window, theirs._idx_sample(4)["vil"][0], 1e-6, "Our window")
    order = np.random.RandomState(0).permutation(len(ours)).tolist()

    # Each window is dropped as the next is read. The reference's models need theirs contiguous.
    def read_ours() -> None:
        for index in order:
            ours[index]

    def read_theirs() -> None:
        for index in order:
            theirs._idx_sample(index)["vil"].contiguous()

    return contest(f"{len(order)} windows", case, {OURS: read_ours, REFERENCE: read_theirs}, options)

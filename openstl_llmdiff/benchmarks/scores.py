"""The scores benchmark: CSI and CRPS of 10 members, beside the reference CSI metric and scoringrules.

The peer sums in float32 and knows no missing pixels, where our scores sum in float64.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from openstl_llmdiff.benchmarks.contest import SHAPES, chosen, contest, require_close, storms
from openstl_llmdiff.benchmarks.reference import reference_module
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import Call
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.evaluation import score, verify

MEMBERS = 10
# scoringrules' backends, and its estimators of the empirical CRPS that are not far slower than the others.
VARIANTS = (("numba", "qd"), ("numba", "nrg"), ("numpy", "qd"), ("torch", "qd"))


def run(options: Options) -> Iterator[list[Result]]:
    """Time the scores of one sample of each size."""
    for case in chosen(SHAPES, options):
        yield _compare(case, options)


def _compare(case: str, options: Options) -> list[Result]:
    try:
        import scoringrules

        metric = reference_module("metrics.sevir").SEVIRSkillScore(layout="NTHW", metrics_list=("csi",))
    except ImportError as error:
        raise InputError(f"This benchmark's peers need {error.name}: install the test extra.") from error
    shape, device = SHAPES[case], options.device
    codes = storms(1 + MEMBERS, shape.predicted, shape).to(device)
    truth, members = codes[:1], codes[None, 1:].float()
    # The peers get their input as they like it best: on 0..1, with the members last.
    unit_truth, unit_members = truth / 255, (members / 255).movedim(1, -1).contiguous()
    metric.to(device)

    def ours() -> list[float]:
        scores = score(members, truth, families=("csi", "crps"))
        return [scores["csi_74"], scores["crps"]]

    def theirs(backend: str, estimator: str) -> list[float]:
        metric.reset()
        metric.update(unit_members.mean(-1), unit_truth)
        pair = [x if backend == "torch" else x.cpu().numpy() for x in (unit_truth, unit_members)]
        with device:  # scoringrules makes its own tensors on the default device
            crps = scoringrules.crps_ensemble(*pair, estimator=estimator, backend=backend)
        return [metric.compute()[74]["csi"], float(crps.mean())]

    wanted = torch.tensor(ours())

    def check(call: Call) -> dict[str, float]:
        require_close(wanted, torch.tensor(call()), 1e-2, "Our CSI or CRPS")
        return {}

    calls: dict[str, Call] = {OURS: ours, **{" ".join(pair): partial(theirs, *pair) for pair in VARIANTS}}
    everything: dict[str, Call] = {OURS: lambda: verify(members, truth).compute()}
    return [
        *contest(f"CSI and CRPS, {MEMBERS} members", case, calls, options, check),
        *contest(f"All scores, {MEMBERS} members", case, everything, replace(options, peers=None)),
    ]

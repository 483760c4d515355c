"""A whole hindcast: from a model and an archive to scores and a verdict."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from openstl_llmdiff.core.checks import require_choice
from openstl_llmdiff.core.distributed import process_group
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.files import claim_output, writing
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.core.version import __version__
from openstl_llmdiff.data.provenance import periods_of, places_of, trainings_in
from openstl_llmdiff.evaluation.composite import DEFAULT_THRESHOLDS, summarise
from openstl_llmdiff.evaluation.results import HINDCAST
from openstl_llmdiff.hindcast.journal import Journal
from openstl_llmdiff.hindcast.replay import Case, Replay
from openstl_llmdiff.hindcast.schedule import LEAD_IN_MINUTES, Schedule
from openstl_llmdiff.hindcast.tally import Tally
from openstl_llmdiff.hindcast.verdict import compare, verdict
from openstl_llmdiff.inference import Nowcaster, load
from openstl_llmdiff.methods.pysteps import BASELINES, import_pysteps
from openstl_llmdiff.radar.arrays import from_xarray, is_xarray
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.screening import MOST_WARNINGS, as_warnings
from openstl_llmdiff.radar.times import after, parse_time
from openstl_llmdiff.reporting.hindcasts import for_result_file

# A process with the dry cases may wait long for one with the wet. PyTorch would give up after 30 minutes.
LONGEST_WAIT = timedelta(days=7)
LOG_SECONDS = 60
"""The time between two reports of progress, where they go to a file and not to a terminal."""
LONE_SHARE = 0.1
"""If this share of the frames has a gap on both sides, the feed has probably changed its step."""


def hindcast(
    model: Nowcaster | str | Path,
    inputs: Any,
    out: str | Path | None = None,
    *,
    baseline: str | None = None,
    every: float = 60,
    start: str | None = None,
    until: str | None = None,
    members: int | None = None,
    horizon: float | None = None,
    seed: int = 0,
    thresholds: Sequence[float] = DEFAULT_THRESHOLDS,
    reading: Reading | None = None,
) -> dict[str, Any]:
    """Replay an archive through a model, and score it on whole composites beside persistence and STEPS.

    Under `torchrun` or `srun`, the processes share the issue times, and each returns the whole result.

    Args:
        model: What `ol.load` gave, or what it takes.
        inputs: A file, folder or glob pattern, a list of them, or an xarray of radar.
        out: A JSON file for the result. With it, a run that was killed goes on where it stopped.
        baseline: "steps" or "linda", to score that ensemble of pysteps too.
        every: The minutes between issue times.
        start: The earliest issue time, in ISO 8601.
        until: The latest issue time.
        members: The size of each ensemble, by default the model's own.
        horizon: In minutes, by default the model's own.
        seed: Of the model's noise.
        thresholds: For CSI and FSS, in mm/h.
        reading: What the files do not say themselves.

    Returns:
        What `out` holds: the number of `cases`, mean scores under `forecast`, `persistence` and `steps`, the
        `verdict`, and more that docs/hindcast.md lists.

    Raises:
        InputError: If an argument or the archive cannot be used, or no case can be scored.
    """
    first = None if start is None else parse_time(start, "--from")
    last = None if until is None else parse_time(until, "--until")
    schedule = Schedule(every, first, last)
    if baseline is not None:
        require_choice("--baseline", baseline, list(BASELINES))
        import_pysteps()
    out = None if out is None else Path(out).expanduser()
    claim_output(out, ".json", lambda path: json.loads(path.read_bytes())["kind"] == HINDCAST)

    with process_group():
        model = model if isinstance(model, Nowcaster) else load(model)
        radar = _open(inputs, reading or Reading(), model)
        feed_step = schedule.feed_step(radar.times)
        if not (radar.dated and feed_step):
            raise _refusal(radar, "has no run of dated frames; give an archive of several hours.")
        replay = Replay(model, radar, feed_step, members, horizon, seed, thresholds, baseline)
        times = schedule.issue_times(radar.times, replay.step, model.needs.history, replay.lead_minutes[-1])
        # Without a checkpoint's hash, nothing would tell an earlier run's weights from these.
        journal = Journal(out.with_suffix(".cases"), replay) if out and model.sha256 else None
        tally = _score_on_all_ranks(journal.score if journal else replay.score, times, replay.forecasters)
        result = _result(replay, schedule, tally)
        if out and is_first_rank():
            with writing(out) as draft:
                draft.write_text(json.dumps(result, indent=1, allow_nan=False) + "\n")
        if dist.is_initialized():
            dist.barrier()
        if journal:
            journal.remove()
    return result


def is_first_rank() -> bool:
    """Whether this process is alone, or the first of its job."""
    return int(os.environ.get("RANK", 0)) == 0


def _open(inputs: Any, reading: Reading, model: Nowcaster) -> Radar:
    if is_xarray(inputs):
        return from_xarray(inputs, reading)
    return open_archive(inputs, reading, model.scale)


def _score_on_all_ranks(
    score: Callable[[np.datetime64], Case], times: Sequence[np.datetime64], forecasters: Sequence[str]
) -> Tally:
    """Each rank scores its share of `times`, and gets the tally of all."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    patient_group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT) if ranks > 1 else None
    tally = Tally(forecasters)
    pace = {} if sys.stderr.isatty() else {"delay": LOG_SECONDS, "mininterval": LOG_SECONDS}
    for time in tqdm(times[rank::ranks], unit="case", disable=rank > 0, leave=False, **pace):
        tally.add(score(time))
    if ranks == 1:
        return tally
    tallies = [tally] * ranks
    dist.all_gather_object(tallies, tally, group=patient_group)
    return Tally.merged(tallies)


def _result(replay: Replay, schedule: Schedule, tally: Tally) -> dict[str, Any]:
    cases = tally.cases
    outcomes = Counter(case["outcome"] for case in cases)
    scored = [case for case in cases if case["outcome"] == "scored"]
    dropped = [case for case in cases if "reason" in case]
    if not scored:
        raise _refusal(replay.radar, f"has no case to score: {_why_none(replay, cases, dropped)}")

    warnings = _archive_warnings(replay, schedule, dropped)
    for case in cases:
        if case["outcome"] == "failed":
            warnings.append(f"The case of {case['time']} is dropped for all, as {case['reason']}.")
    warnings += _training_warnings(replay, scored)
    summaries = {
        name: summarise([{"totals": sums}], replay.thresholds) for name, sums in tally.totals.items()
    }
    scores = {name: summary.pop("scores") for name, summary in summaries.items()}
    comparison = compare(scored, rival=replay.forecasters[-1])
    gaps = schedule.count_gaps(replay.radar.times, replay.step)
    return {
        "kind": HINDCAST,
        "version": __version__,
        "model": replay.model.name,
        "settings": replay.settings | {"every": float(schedule.every)},
        "cases": len(scored),
        **scores,
        "verdict": verdict(replay.model.name, comparison),
        "comparison": comparison,
        "warnings": warnings,
        "skipped": {name: outcomes[name] for name in ("dry", "faulty", "failed")} | {"gaps": gaps},
        "dropped": dropped,
        "details": summaries,
        "by_case": for_result_file(scored, replay.forecasters, comparison["rival"]),
    }


def _refusal(radar: Radar, fault: str) -> DataError:
    """The files that were left out may be the cause, as when the newest has changed the grid."""
    left_out = as_warnings(radar.skipped)
    return DataError(" ".join([f"{radar.name} {fault}", *left_out[:1], *left_out[MOST_WARNINGS:]]))


def _archive_warnings(replay: Replay, schedule: Schedule, dropped: Sequence[Case]) -> list[str]:
    """Sentences on the parts of the archive that are not scored."""
    warnings = as_warnings(replay.radar.skipped)
    if faulty := [case for case in dropped if case["outcome"] == "faulty"]:
        warnings.append(f"The first case with faulty frames is {faulty[0]['time']}: {faulty[0]['reason']}")
    lone_frames = schedule.count_lone_frames(replay.radar.times, replay.step)
    if lone_frames > LONE_SHARE * len(replay.radar.times):
        warnings.append(
            f"{lone_frames} frames lie more than {replay.step:g} minutes from any other, and give no case; "
            "if the time step changes, score each period by itself with --from and --until."
        )
    return warnings


def _why_none(replay: Replay, cases: Sequence[Case], dropped: Sequence[Case]) -> str:
    if dropped:
        return f"at {dropped[0]['time']}, {dropped[0]['reason']}"
    if cases:
        return f"it is dry at all {counted(len(cases), 'issue time')}; give a period with rain."
    history = max(replay.model.needs.history, LEAD_IN_MINUTES)
    return (
        f"an issue time needs a frame every {replay.step:g} minutes from {history:g} before it to "
        f"{replay.lead_minutes[-1]:g} after it; give a longer period, or a shorter --horizon."
    )


def _training_warnings(replay: Replay, cases: Sequence[Case]) -> list[str]:
    """A sentence if any case lies in a period on which the weights were trained or chosen."""
    issued = np.array([case["time"] for case in cases], dtype="datetime64[s]")
    ended = after(issued, np.array(replay.lead_minutes[-1]))
    is_known = np.zeros(len(cases), dtype=bool)
    is_same_place = False
    for record in _records(replay.model.trained_on):
        for first, last in periods_of(record):
            overlaps = (issued <= last) & (ended >= first)
            is_known |= overlaps
            if overlaps.any() and replay.grid.place in places_of(record):
                is_same_place = True
    if not is_known.any():
        return []
    trained = f"{replay.model.name} was trained on the period of {is_known.sum()} of these {len(cases)} cases"
    if is_same_place:
        return [f"{trained}, so the scores may flatter it; choose other days with --from and --until."]
    # A crop or a regridded copy of the training data has another place too.
    return [f"{trained}, on another grid; if that covers this area, the scores may flatter it."]


def _records(trained_on: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for training in trainings_in(trained_on):
        yield from (training[split] for split in ("train", "val") if training.get(split))

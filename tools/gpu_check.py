"""Run every GPU test and GPU benchmark, in parts. See docs/kernels.md."""

import argparse
import json
import math
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from openstl_llmdiff.benchmarks.attention import all_cases
from openstl_llmdiff.benchmarks.attention_peers import COMPILED, SCHEDULES
from openstl_llmdiff.benchmarks.report import Result, describe, plot

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 455  # so that a part ends within 8 minutes, with this program's own start


def plan_parts(folder: Path) -> dict[str, list[str]]:
    """The arguments to Python of each part, the most telling first. Compiling takes most of their time."""

    def tests(name: str, *selection: str) -> dict[str, list[str]]:
        return {name: ["-m", "pytest", "-v", "-m", "gpu", f"--junitxml={folder / name}.xml", *selection]}

    def ignoring(*paths: str) -> list[str]:
        return [f"--ignore={path}" for path in paths]

    def timings(name: str, cases: list[str], size: int, *options: str) -> dict[str, list[str]]:
        command = ["tools/benchmark.py", "attention", "--device", "cuda", *options]
        parts = {}
        for number, start in enumerate(range(0, len(cases), size), start=1):
            part = f"{name}-{number}"
            parts[part] = [*command, "--out", f"{folder / part}.json", "--only", *cases[start : start + size]]
        return parts

    def jobs(name: str, *options: str) -> dict[str, list[str]]:
        return {name: ["tools/benchmark.py", *options, "--device", "cuda", "--out", f"{folder / name}.json"]}

    results = "tests/kernels/test_results.py"
    norms = "tests/kernels/test_norms.py"
    sizes = "tests/kernels/test_gpu.py"
    model = [f"tests/methods/test_{name}.py" for name in ("kernel_path", "replay", "on_gpu")]
    cases = [case.name for case in all_cases()]
    # One case for each shape of tile is enough to judge the rule that picks a schedule.
    tiles = {
        (
            case.width,
            math.ceil(math.prod(case.cuboids.extent(case.grid)) / 16),
            case.global_vectors,
        ): case.name
        for case in reversed(all_cases())
    }
    return {
        **tests("self-check", "tests/kernels/test_backends.py"),
        **tests("kernel", results, "-k", "not other_types"),
        **tests("norm-kernels", norms),
        **tests("model", *model),
        **jobs("nowcast", "nowcast", "--only", "256x256", "scaling"),
        **timings("speed", cases, 15, "--peers", "reference", "sdpa"),
        **jobs("norms", "norms", "--peers", "eager"),
        **jobs("earthformer", "model"),
        **jobs("forecast", "forecast", "--repeats", "1"),
        **jobs("pipeline", "data", "scores", "memory"),
        **jobs("norms-compiled", "norms", "--peers", "compiled"),
        **jobs("earthformer-compiled", "model", "--only", "SEVIR", "--peers", "compiled"),
        **tests("sizes", sizes),
        **tests("operator", "tests/kernels", *ignoring(results, norms, sizes)),
        **tests("package", "tests", *ignoring("tests/kernels", *model)),
        **tests("types", results, "-k", "other_types"),
        **timings("compiled", cases, 6, "--batch", "16", "--peers", *COMPILED),
        **timings("schedules", list(tiles.values()), 4, "--batch", "16", "--peers", *SCHEDULES),
        **timings("compiled-single", cases, 6, "--batch", "1", "--peers", *COMPILED),
    }


def run_part(arguments: list[str], log: Path, seconds: float = PART_SECONDS) -> str:
    """Runs one part in a process of its own, so that no crash or CUDA error reaches the others."""
    start = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, stdout=file, stderr=file)
        try:
            code = process.wait(seconds)
            outcome = "passed" if code == 0 else f"FAILED with exit status {code}"
        except subprocess.TimeoutExpired:
            outcome = "FAILED by running out of time"
            process.send_signal(signal.SIGINT)  # pytest then still reports the failures so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
    return f"{outcome} after {time.monotonic() - start:.0f} s"


def summarise(folder: Path) -> None:
    """Joins all that the folder holds, from this run or earlier ones, into one page and one plot."""
    outcomes = [f"- {path.stem}: {path.read_text().strip()}" for path in sorted(folder.glob("*.outcome"))]
    # Other schedules of our own kernel are no rivals, and so stay in their own parts' files.
    paths = [path for path in sorted(folder.glob("*.json")) if not path.name.startswith("schedules")]
    records = [json.loads(path.read_text()) for path in paths]
    results = [Result(**result) for record in records for result in record["results"]]
    machines = sorted({f"{record['device']}, {record['versions']}" for record in records})
    (folder / "summary.md").write_text(
        "\n\n".join(["\n".join(outcomes), *machines, describe(results)]) + "\n"
    )
    if any("ms" in result.figures for result in results):
        plot(results, records[0]["device"], folder / "summary.png")


def main(argv: list[str] | None = None) -> None:
    """Run the parts that the command line names, and fail if any of them does."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="such as kernel, speed or speed-2 (all)")
    parser.add_argument("--out", type=Path, default=ROOT / "work_dirs" / "gpu_check", metavar="DIR")
    parser.add_argument("--list", action="store_true", help="name the parts and run nothing")
    args = parser.parse_args(argv)
    folder = args.out.resolve()
    parts = plan_parts(folder)
    names = {name: {name, name.rstrip("0123456789").rstrip("-")} for name in parts}
    if unknown := set(args.parts).difference(*names.values()):
        sys.exit(f"error: there is no part named {min(unknown)}. The parts are {', '.join(parts)}.")
    chosen = [name for name in parts if not args.parts or names[name].intersection(args.parts)]
    if args.list:
        print("\n".join(chosen))
        return
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no CUDA device, and every part needs one.")

    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in chosen:
        for suffix in ".json", ".png":  # a benchmark refuses to replace a plot whose results are gone
            (folder / f"{name}{suffix}").unlink(missing_ok=True)
        outcome = run_part(parts[name], folder / f"{name}.log")
        (folder / f"{name}.outcome").write_text(outcome + "\n")
        summarise(folder)
        print(f"{name}: {outcome}", flush=True)
        if not outcome.startswith("passed"):
            failed.append(name)
    print(f"The logs and summary.md are in {folder}.")
    if failed:
        sys.exit(f"error: these parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()

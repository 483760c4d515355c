"""The attention benchmark and the GPU check, on cases small enough for any machine."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from llmdiff_kernels import Cuboids
from openstl_llmdiff.benchmarks import attention, attention_peers
from openstl_llmdiff.benchmarks.attention_cases import Case, config_cases
from openstl_llmdiff.benchmarks.report import Options, Result, summary
from openstl_llmdiff.benchmarks.timing import saved_megabytes
from openstl_llmdiff.cli import main

CPU = torch.device("cpu")
CASES = [
    Case((4, 4, 4), 32, 2, Cuboids((2, 2, 2), (1, 1, 1)), global_vectors=2, dropout=0.1),
    Case((2, 3, 4), 32, 2, Cuboids((None, 2, 2)), memory_frames=3),
]


@pytest.fixture
def small_cases(monkeypatch):
    monkeypatch.setattr(attention, "all_cases", lambda: dict.fromkeys(CASES, ("small",)))
    monkeypatch.setattr(attention, "copy_bandwidth", lambda device: 10.0)


def test_sevir_cases_are_the_layers_of_both_networks():
    names = [case.name for case in config_cases("sevir/llmdiff.py")]
    # Earthformer: 6 in the encoder, and 3 + 2 in the decoder. The denoiser: 6 and 6 + 2.
    assert len(set(names)) == len(names) == 25
    assert {"13x32x32 d32 1x32x1 g8", "12x16x16 d128 12x1x1 cross"} <= set(names)


def test_the_fast_recipes_first_network_is_traced_on_as_many_frames_as_it_predicts():
    cases = config_cases("sevir/llmdiff_fast.py")
    assert {case.grid[0] for case, network in cases.items() if network == "Earthformer"} == {12}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_flex_peer_computes_the_same_operator(case):
    torch.manual_seed(0)
    inputs = case.operator_inputs(2, torch.float32, CPU)
    found = attention_peers.Reordered(case, CPU).flex(inputs, 0.0)
    torch.testing.assert_close(found, attention_peers.operator("torch", case, CPU)(inputs, 0.0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_command_writes_checked_timings_and_a_plot(small_cases, device, tmp_path, capsys):
    out = tmp_path / "attention.json"
    main(["benchmark", "attention", f"--device={device}", f"--out={out}", "--peers", "reference", "sdpa"])
    record = json.loads(out.read_text())
    assert record["versions"]["torch"] == torch.__version__
    assert {r["implementation"] for r in record["results"]} == {
        "ours",
        "reference",
        "sdpa",
        "projections alone",
    }
    assert all(r["failure"] is None and r["figures"]["ms"] > 0 for r in record["results"])
    assert {row["cases"] for row in record["summary"]} == {2}
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "4x4x4 d16 2x2x2 shifted g2" in capsys.readouterr().out


def test_wrong_results_are_reported_and_not_timed(small_cases, monkeypatch, tmp_path):
    right = attention_peers.packed_cuboid_attention

    def wrong(*arguments, backend, **options):
        return right(*arguments, backend=backend, **options) * (1.1 if backend == "auto" else 1)

    monkeypatch.setattr(attention_peers, "packed_cuboid_attention", wrong)
    out = tmp_path / "attention.json"
    with pytest.raises(SystemExit, match="our implementation failed"):
        main(
            ["benchmark", "attention", "--device=cpu", f"--out={out}", "--peers", "sdpa", "--only", "*cross"]
        )
    results = json.loads(out.read_text())["results"]
    assert {(r["implementation"], bool(r["figures"])) for r in results} == {("ours", False), ("sdpa", True)}


def test_a_peer_that_cannot_train_keeps_its_forward_time(small_cases, monkeypatch):
    sdpa = attention_peers.Reordered.sdpa
    monkeypatch.setattr(attention_peers.Reordered, "sdpa", lambda *arguments: sdpa(*arguments).detach())
    results = attention.compare(CASES[0], 1, ["sdpa"], Options(CPU), bandwidth=10)
    assert [(bool(r.figures), bool(r.failure)) for r in results if r.implementation == "sdpa"] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["speed"], "no benchmark named speed"),
        (["attention", "--peers", "xformers"], "not xformers"),
        (["attention", "--only", "huge"], "No attention case matches"),
        (["attention", "--batch", "0"], "at least 1"),
        (["attention", "--out", "results.csv"], "must name a .json file"),
    ],
)
def test_bad_options_get_one_sentence(small_cases, arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["benchmark", *arguments])
    assert message in capsys.readouterr().err


def test_speed_up_is_the_geometric_mean_against_the_fastest_peer_of_each_case():
    times = {"a": {"ours": 1.0, "x": 8.0, "y": 9.0}, "b": {"ours": 4.0, "x": 7.0, "y": 2.0}}
    results = [Result("t", case, n, {"ms": ms}, ["all"]) for case in times for n, ms in times[case].items()]
    results += [Result("t", "a", "floor", {"ms": 0.1}, floor=True), Result("t", "a", "z", failure="refused")]
    assert summary(results) == [
        {
            "task": "t",
            "group": "all",
            "cases": 2,
            "speed-up": pytest.approx(2),
            "worst": 0.5,
            "failed peers": 1,
        }
    ]


def test_saved_memory_counts_each_storage_once():
    x = torch.ones(250_000, requires_grad=True)
    assert saved_megabytes(lambda: (x * x).exp()) == 2  # x, and the exponential


def test_a_schedule_changes_the_plan_and_is_undone():
    plan = pytest.importorskip("llmdiff_kernels.fused.attention.plan")
    arguments = (Cuboids((None, 1, 1)), (13, 32, 32), (13, 32, 32), 4, 32, 2, 0, 0.0, False)
    usual = plan.make_plan(*arguments).warps
    with attention_peers.scheduled("more-warps"):
        assert plan.make_plan(*arguments).warps == 2 * usual
    assert plan.make_plan(*arguments).warps == usual


@pytest.fixture(scope="module")
def gpu_check():
    return runpy.run_path(str(Path(__file__).parents[2] / "tools" / "gpu_check.py"))


def test_gpu_check_times_every_case_against_every_peer(gpu_check, tmp_path):
    commands = gpu_check["plan_parts"](tmp_path).values()
    for case in attention.all_cases():
        assert set(attention.PEERS) <= {word for words in commands if case.name in words for word in words}


def test_gpu_check_goes_on_after_a_part_fails(gpu_check, small_cases, monkeypatch, tmp_path):
    main(["benchmark", "attention", "--device=cpu", f"--out={tmp_path / 'earlier.json'}"])
    parts = {"broken": ["-c", "print('so far'); exit(3)"], "fine-1": ["-c", ""], "unasked": ["-c", ""]}
    monkeypatch.setitem(gpu_check["main"].__globals__, "plan_parts", lambda folder: parts)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit, match=r"failed: broken\.$"):
        gpu_check["main"](["broken", "fine", f"--out={tmp_path}"])
    page = (tmp_path / "summary.md").read_text()
    assert "broken: FAILED with exit status 3" in page
    assert "fine-1: passed" in page
    assert CASES[0].name in page
    assert "unasked" not in page
    assert (tmp_path / "broken.log").read_text() == "so far\n"


def test_gpu_check_can_run_a_benchmark_again(gpu_check, small_cases, monkeypatch, tmp_path):
    command = ["benchmark", "attention", "--device=cpu", f"--out={tmp_path / 'speed.json'}"]
    for name in "speed.json", "speed.png":
        (tmp_path / name).write_text("from the last run")
    names = gpu_check["main"].__globals__
    monkeypatch.setitem(names, "plan_parts", lambda folder: {"speed": command})
    monkeypatch.setitem(names, "run_part", lambda arguments, log: main(arguments) or "passed")
    monkeypatch.setitem(names, "summarise", lambda folder: None)
    monkeypatch.setitem(names, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True)))
    gpu_check["main"]([f"--out={tmp_path}"])
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_gpu_check_stops_a_part_that_runs_too_long(gpu_check, tmp_path):
    assert "out of time" in gpu_check["run_part"](
        ["-c", "import time; time.sleep(60)"], tmp_path / "log", 0.2
    )

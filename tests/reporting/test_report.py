import csv
import hashlib
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from mmengine.registry import DATASETS, MODELS

from openstl_llmdiff.engine import read_config
from openstl_llmdiff.engine.testing import _parts
from openstl_llmdiff.evaluation import ScoreSpec, score
from openstl_llmdiff.evaluation.totals import LeadAccumulator, ratios
from openstl_llmdiff.evaluation.verification import FAMILIES
from openstl_llmdiff.reporting import format_result, plots, read_run, report
from openstl_llmdiff.reporting.formats import Number, Table
from openstl_llmdiff.reporting.intervals import interval, resample
from openstl_llmdiff.reporting.tables import make_tables

from .lagged import FRAMES, Lagged, Noise, by_hand, llmdiff

pytestmark = pytest.mark.usefixtures("on_cpu")

HOSTILE = r"_=$\x^$ | <b>&"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_report_has_every_table_and_figure_and_keeps_names_as_text(results, tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    shutil.copy(results / "one.details.npz", tmp_path / "scores.details.npz")
    shutil.copy(results / "one.json", tmp_path / "scores.json")
    llmdiff("report", f"{HOSTILE}={results / 'two.json'}", tmp_path, "--out", tmp_path, "--product", "q70")

    text = (tmp_path / "report.md").read_text()
    links = re.findall(r"\]\((.+?)\)", text)
    assert all((tmp_path / link).stat().st_size for link in links)
    assert {"table2.tex", "figure6.png", "figure7.png", "reliability.png", "ranks.png", "spectrum.png"} < {
        *links
    }
    assert "6 samples of 5 events, the test split" in text
    assert "another --sample are left out" in text
    assert r"\_=\$\\x^\$ \| \<b\>\&" in text
    assert HOSTILE not in text
    assert all(any(HOSTILE in x.get_text() for x in figure.findobj(Text)) for figure in figures)

    persistence, two, one = rows_of(tmp_path / "table2.csv")
    assert [row["Model"] for row in (persistence, two, one)] == ["Persistence", HOSTILE, tmp_path.name]
    assert (two["Product"], one["Product"]) == ("Quantile 0.7", "Single forecast")
    quantile = np.quantile(FRAMES[:, :2].numpy().astype(float), 0.7, 1, keepdims=True)
    assert float(two["MSE (1e-3)"]) == pytest.approx(
        1000 * np.mean((quantile - FRAMES[:, 2:].numpy()) ** 2) / 255**2, abs=1e-3
    )
    assert f"**{by_hand(slice(6), 2)['crps']:.4f}**" in (tmp_path / "table2.md").read_text()

    fmi = by_hand(slice(3), 1)["crps"], by_hand(slice(3), 2)["crps"]
    row = rows_of(tmp_path / "sources.csv")[1]
    assert (row["Source"], row["Events"], row["CRPS"]) == ("fmi", "2", f"{fmi[1]:.4f}")
    row = rows_of(tmp_path / "source_differences.csv")[0]
    assert float(row["Difference"]) == pytest.approx(fmi[0] - fmi[1], abs=1e-5)
    # A quarter of the resamples of two events hold either one twice, so these are the interval's ends.
    ends = sorted(by_hand(rows, 1)["crps"] - by_hand(rows, 2)["crps"] for rows in ([0, 1], [2]))
    assert [float(row["Low"]), float(row["High"])] == pytest.approx(ends, abs=1e-5)


def test_equal_forecasts_differ_by_nothing_in_every_resample(results):
    run = read_run(results / "one.json")
    rows = make_tables([run, run.persistence()], run, "")["differences"].rows
    assert {cell for row in rows for cell in row[3:]} == {Number("+0.00000"), Number("+0.0000")}


def test_the_interval_of_a_mean_is_the_normal_one():
    values = np.random.default_rng(1).normal(size=400)
    means = values @ resample(np.ones(400, bool)) / 400
    half = 1.96 * values.std() / 20
    assert means[0] == pytest.approx(values.mean())
    assert interval(means[1:]) == pytest.approx((means[0] - half, means[0] + half), abs=0.008)


def test_one_dry_event_is_labelled_partial_and_gets_no_interval(results, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: path.touch())
    llmdiff("report", results / "dry.json", "--out", tmp_path)
    assert "only part of the test split" in (tmp_path / "table2.tex").read_text()
    assert rows_of(tmp_path / "table2.csv")[1]["CSI-M"] == "undefined"
    assert {row["Low"] for row in rows_of(tmp_path / "differences.csv")} == {"undefined"}
    assert "spectrum.png" not in (tmp_path / "report.md").read_text()


def test_a_trained_model_is_recorded_and_has_its_row_in_the_ablation(tiny_config, trained, tmp_path, capsys):
    weights, out = trained / "model.pth", tmp_path / "ours.json"
    options = "--ensemble", "--split", "val", "--cfg-options", "randomness.seed=7", "model.sampling.seed=5"
    llmdiff("test", tiny_config, weights, "--work-dir", tmp_path, "--out", out, *options)
    assert "Probability-matched mean" in capsys.readouterr().out
    run = read_run(out)
    runs = make_tables([run], run, "")["runs"]
    record = dict(zip(runs.header, runs.rows[0], strict=True))
    assert (record["Sampling seed"], record["Training seed"]) == ("5", "0")  # the weights', not the config's
    assert run.summary["checkpoint_sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest()
    assert (run.summary["samples"], run.summary["partial"]) == (3, False)
    (row,) = make_tables([run.persistence(), run], run, "")["table3"].rows
    assert row[:4] == ["ours", "yes", "yes", "Ensemble mean"]


def changed(run, name, **summary):
    return replace(run, name=name, result=replace(run.result, summary=run.summary | summary))


def test_a_report_names_the_runs_that_were_trained_on_a_partial_download(results):
    run = read_run(results / "two.json")
    older = changed(run, "older")
    del older.summary["partial_training"]
    assert "download" not in report._scope([run, older])
    assert report._scope([run, changed(run, "cut", partial_training=True)]).endswith("partial download: cut.")


def test_the_ablation_tells_the_shipped_configs_apart_or_leaves_them_out(results):
    wanted = {
        "earthformer": ["no", "no"],
        "earthformer_diffusion": ["yes", "no"],
        "earthformer_llama": ["no", "yes"],
        "llmdiff": ["yes", "yes"],
        "llmdiff_random": ["yes", "shuffled"],
    }
    run = read_run(results / "one.json")
    runs = [
        changed(run, name, parts=list(_parts(read_config(Path(f"radar_mini/{name}.py"))["model"])))
        for name in (*wanted, "llmdiff_fast", "unet")
    ]
    assert {row[0]: row[1:3] for row in make_tables(runs, runs[0], "")["table3"].rows} == wanted


@pytest.mark.parametrize(
    ("name", "sampler", "noted"),
    [("two", "matched", True), ("two", "independent", False), ("one", "matched", False)],
)
def test_paired_members_are_named_wherever_a_score_assumes_independence(results, name, sampler, noted):
    run = changed(read_run(results / f"{name}.json"), "fast", sampler=sampler)
    assert ("depend on each other" in format_result(run.summary)) == noted
    for table in make_tables([run.persistence(), run], run, "").values():
        assumes = "Fair CRPS" in table.csv()
        assert ("members of fast depend on each other" in table.caption) == (noted and assumes)


def test_opposite_pairs_bias_the_fair_crps_and_the_spread_as_documented():
    random = np.random.default_rng(0)
    truth, members = random.normal(size=(1, 1, 400, 400)), random.normal(size=(1, 8, 1, 400, 400))
    pairs = np.concatenate([members[:, :4], -members[:, :4]], 1)
    independent, paired = (score(128 + 10 * x, 128 + 10 * truth) for x in (members, pairs))
    assert paired["crps_fair"] / independent["crps_fair"] == pytest.approx(1 - (2**0.5 - 1) / 7, abs=0.005)
    assert paired["spread_skill"] == pytest.approx((9 / 7) ** 0.5, abs=0.01)


def test_text_is_escaped_in_each_format_and_numbers_are_not():
    table = Table(
        "", "100%", ["Model", "x"], [["=1+1", Number("-0.5", bold=True)], ["[a]\n\\b_&", Number("1")]]
    )
    assert table.csv() == "Model,x\n'=1+1,-0.5\n[a] \\b_&,1\n"
    assert table.markdown().splitlines()[2:] == ["| =1+1 | **-0.5** |", r"| \[a\] \\b\_\& | 1 |"]
    wanted = {r"\caption{100\%}", r"=1+1 & \textbf{$-$0.5} \\", r"{[}a{]} \textbackslash{}b\_\& & 1 \\"}
    assert wanted < set(table.latex().splitlines())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize(
    "preamble", ["", pytest.param(r"\usepackage[T1]{fontenc}\twocolumn", marks=pytest.mark.slow)]
)
def test_latex_tables_compile_and_stay_on_the_page(results, tmp_path, preamble):
    run = changed(read_run(results / "two.json"), r"[_%&#^~\{}<>|$]", sampler="matched")
    names = "Me\u0301téo Łódź", "a--b λ=1", "*雷", "pysteps_extrapolation"
    tables = make_tables([run, *(changed(run, name) for name in names)], run, "")
    letters = [["".join(map(chr, range(start, start + 16)))] for start in range(32, 0x400, 16)]
    body = "".join(table.latex() for table in (*tables.values(), Table("", "雷ą", ["Letters"], letters)))
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{graphicx}}{preamble}\begin{{document}}"
        f"\n{body}\\end{{document}}",
        encoding="utf-8",
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "all"], cwd=tmp_path, capture_output=True)
    log = (tmp_path / "all.log").read_text(errors="replace")
    assert not re.findall(r"^!.*|.*(?:Overfull|Float too large|Missing character).*", log, re.MULTILINE)
    assert done.returncode == 0
    if shutil.which("pdftotext") and not preamble:
        text = subprocess.check_output(["pdftotext", "-layout", "all.pdf", "-"], cwd=tmp_path).decode()
        assert all(part in text for part in ("a--b λ=1", "*[U+96F7]", "--cfg-options", "{}<>|"))
        # Four runs, five scores and two sources make 40 rows, which take two floats.
        assert len(re.findall(r"(?:fmi|mrms) .*\+0\.0+ +\+0\.0+ +\+0\.0+", text)) == 40
        assert re.findall(r"Table (\d+): How each", text) == [str(len(tables))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("two.json flowcast.json", "the same --protocol"),
        ("two.json val.json", "different samples (6 of test and 2 of val)"),
        ("two.json weaker.json", "same sample ids but other frames"),
        ("two.json two.json", "Two rows would be called 'two'"),
        ("Persistence=two.json", "Two rows would be called 'Persistence'"),
        ("two.json --baseline one", "choose from 'Persistence', 'two'"),
        ("two.json --out two.json", "name a folder"),
        ("two.json --product best", "choose from mean, pmm"),
        ("a=absent.json", "absent.json is not an existing .json file"),
        ("lagged.py", "not an existing .json file"),
        ("cheap.json", "not a full test result"),
        ("broken.json", "not a full test result"),
        ("alone.json", "alone.details.npz is absent"),
        ("mixed.json", "from another test"),
    ],
)
def test_what_cannot_be_compared_is_refused_in_one_sentence(results, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(results)
    (results / "broken.json").write_bytes(b"\xff{")
    for source, copy in ("two.json", "alone.json"), ("two.json", "mixed.json"):
        shutil.copy(source, copy)
    shutil.copy("one.details.npz", "mixed.details.npz")
    with pytest.raises(SystemExit):
        llmdiff("report", *arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (results / "work_dirs").exists()


def test_a_report_removes_what_is_left_of_an_older_one_and_nothing_else(results, tmp_path, no_drawing):
    folder, fresh = tmp_path / "used", tmp_path / "fresh"
    llmdiff("report", results / "two.json", "--out", folder)
    assert all((folder / name).exists() for name in ("ranks.png", "products.md", "sources.tex"))
    users = {"mine.png", "table3.csv"}  # these runs give no Table 3
    for name in users:
        (folder / name).touch()
    with (folder / "report.md").open("a") as file:
        file.write("![Mine](mine.png)\n")
    for out in folder, fresh:
        llmdiff("report", results / "dry.json", "--out", out)
    assert not (folder / "sources.tex").exists()
    assert {path.name for path in folder.iterdir()} == {path.name for path in fresh.iterdir()} | users


def test_a_report_shows_each_threshold_that_any_run_has(results, tmp_path, no_drawing):
    runs = (results / f"{name}.json" for name in ("two", "one", "light"))
    llmdiff("report", *runs, "--out", tmp_path, "--product", "q70")
    rows = {(x.pop("Threshold (mm/h)"), x.pop("Model")): x for x in rows_of(tmp_path / "thresholds.csv")}
    assert list(rows) == [(x, name) for x in ("2.5", "10") for name in ("Persistence", "two", "one", "light")]
    # 83.9 + 38.9 ln x is 119.54 and 173.47, which are stored as 120 and 173.
    for value, name, lags, code in (
        ("2.5", "Persistence", 1, 119.54),
        ("2.5", "light", 2, 119.54),
        ("10", "Persistence", 1, 173),
        ("10", "one", 1, 173),
    ):
        members, truth = FRAMES[:, 2 - lags : 2, None].numpy(), FRAMES[:, 2:].numpy() >= code
        said = np.broadcast_to(members.mean(1) >= code, truth.shape)
        hits, brier = (said & truth).sum(), np.mean(((members >= code).mean(1) - truth) ** 2)
        ratios = hits / (said | truth).sum(), hits / truth.sum(), hits / said.sum(), said.sum() / truth.sum()
        product = "Ensemble mean" if lags > 1 else "Single forecast"
        assert list(rows[value, name].values()) == [product, *(f"{x:.4f}" for x in (*ratios, brier))]
    assert rows["10", "two"]["CSI"] == rows["10", "light"]["Brier"] == ""
    assert "A row is empty where" in (tmp_path / "report.md").read_text()
    llmdiff("report", results / "two.json", "--out", tmp_path)
    assert not list(tmp_path.glob("thresholds.*"))


def test_a_new_family_shows_in_tests_and_reports(results, tmp_path, monkeypatch, no_drawing):
    class Excess(LeadAccumulator):
        specs = (ScoreSpec("excess", "Excess (codes)", lower_is_better=None, digits=1),)

        def measure(self, block):
            return {"excess": (block.mean - block.truth).sum((-2, -1)), "pixels": block.pixels}

        def scores(self, totals):
            return {"excess": ratios(totals["excess"].sum(0), totals["pixels"].sum(0))}

    monkeypatch.setitem(FAMILIES, "excess", Excess)
    monkeypatch.setitem(MODELS.module_dict, "Lagged", Lagged)
    monkeypatch.setitem(DATASETS.module_dict, "Noise", Noise)
    out = tmp_path / "new.json"
    llmdiff("test", results / "lagged.py", "--work-dir", tmp_path, "--out", out)
    llmdiff("report", out, results / "two.json", "--out", tmp_path)
    excess = f"{FRAMES[:, :2].double().mean() - FRAMES[:, 2:].double().mean():.1f}"
    assert re.search(rf"Excess \(codes\) +{excess} ", format_result(read_run(out).summary))
    _, new, older = rows_of(tmp_path / "other_scores.csv")
    assert (new["Excess (codes)"], older["Excess (codes)"]) == (excess, "")

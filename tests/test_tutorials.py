"""The tutorials, followed from top to bottom on small synthetic inputs.

Their `sh` blocks install or download, and are left out. Bash runs their `bash` blocks and the crontab line.
"""

import csv
import json
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from openstl_llmdiff.cli import main
from openstl_llmdiff.data import write_storms

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[1]
# Stands in for the program, and notes its arguments. They then run in this process, which has torch loaded.
RECORDER = "#!/bin/bash\n(IFS=$'\\t'; echo \"$*\") >> ~/commands\n"


def blocks(page):
    """The language and the code of each of a page's examples."""
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a script in the tutorial's working folder, `~/nowcast`."""
    program = tmp_path / "nowcast/.venv/bin/llmdiff"
    program.parent.mkdir(parents=True)
    program.write_text(RECORDER)
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path / "nowcast")
    environment = {"HOME": str(tmp_path), "PATH": f"{program.parent}:{os.environ['PATH']}"}
    commands = tmp_path / "commands"

    def run(script):
        commands.write_text("")
        subprocess.run(["bash", "-euc", script], env=environment, check=True)
        for line in commands.read_text().splitlines():
            main(line.split("\t"))

    return run


def write_feed(rates, times):
    """A file for each frame, with pixels of about 2 km around Utrecht and Rotterdam."""
    _, height, width = rates.shape
    coords = {
        "time": times,
        "lat": ("lat", 52.5 - 0.018 * np.arange(height), {"units": "degrees_north"}),
        "lon": ("lon", 4.1 + 0.029 * np.arange(width), {"units": "degrees_east"}),
    }
    radar = xr.Dataset({"rain": (("time", "lat", "lon"), rates, {"units": "mm/h"})}, coords)
    Path("radar").mkdir()
    for time in times:
        radar.sel(time=[time]).to_netcdf(f"radar/{time:%Y%m%d%H%M}.nc")


def test_a_forecaster_gets_a_map_a_hindcast_and_a_cron_job(shell, drifting_rain, capsys):
    pytest.importorskip("pysteps")
    # The feed is live, or the cron job would refuse it.
    now = pd.Timestamp.now("UTC").tz_localize(None).floor("min")
    times = pd.date_range(end=now, periods=13, freq="10min")
    write_feed(drifting_rain(range(0, 130, 10), size=(64, 64)).numpy(), times)

    for language, code in blocks("tutorial-forecast.md"):
        if language == "bash":
            shell(code)
        elif language == "python":
            exec(code, {})
        elif language == "text":
            *_schedule, command = code.split(maxsplit=5)
            shell(command)

    printed = capsys.readouterr().out
    assert "Highest chance of 5 mm" in printed and "too few days" in printed
    assert set(pd.read_csv("series.csv").dropna(subset="mean")["name"]) == {"Utrecht", "Rotterdam"}
    scores = json.loads(Path("hindcast.json").read_text())
    assert scores["forecast"]["crps_log"] < scores["persistence"]["crps_log"]
    assert "STEPS" in Path("report/report.md").read_text(encoding="utf-8")
    for folder in Path(), Path("latest"):
        forecast = xr.load_dataset(folder / "forecast.nc")
        assert forecast.rain_rate.shape == (20, 12, 64, 64)
        assert forecast.forecast_reference_time == now.to_datetime64()
        assert "<script" in (folder / "map.html").read_text(encoding="utf-8")


STEM = {"widths": [4, 8], "scales": [2, 2], "convs": 1}
LEVELS = {"widths": [16], "feed_forward": [16], "heads": 2}
SMALL = {"stem": STEM, "levels": LEVELS}
SMALL_LLAMA = {"source": "HuggingFaceTB/SmolLM2-135M", "layer": 0}
SMALL_DIFFUSION = {"stage1": {"network": SMALL}, "sampling": {"steps": 1, "members": 2}}
SMALL_LSTM = {"network": {"width": 4, "layers": 2, "patch": 4}}
ABLATION = {
    "earthformer": {"network": SMALL},
    "earthformer_llama": {"network": {**SMALL, "llama": SMALL_LLAMA}},
    "earthformer_diffusion": {**SMALL_DIFFUSION, "denoiser": SMALL},
    "llmdiff": {**SMALL_DIFFUSION, "denoiser": {**SMALL, "llama": SMALL_LLAMA}},
}
OUR_RIVALS = {
    "unet": {"network": {"widths": [4, 8]}},
    "rainformer": {"network": {"width": 8, "heads": 2, "window": 2}},
}
OPENSTL_RIVALS = {"convlstm": SMALL_LSTM, "predrnn": SMALL_LSTM, "e3dlstm": SMALL_LSTM, "phydnet": {}}


def write_small_configs():
    """Each inherits from a shipped config and has its name, so the commands find it first."""
    Path("sevir").mkdir()
    shape = {"observed": 3, "predicted": 2, "height": 16, "width": 16}
    loader = {"num_workers": 0, "dataset": {"observed": 3, "predicted": 2}}
    for name, model in (ABLATION | OUR_RIVALS | OPENSTL_RIVALS).items():
        config = {
            "_base_": str(REPOSITORY / "configs" / "sevir" / f"{name}.py"),
            "model": {**model, "shape": shape},
            "train_cfg": {"total_batch": 2, "max_iters": 1},
            **{f"{split}_dataloader": loader for split in ("train", "val", "test")},
        }
        Path(f"sevir/{name}.py").write_text("\n".join(f"{key} = {value!r}" for key, value in config.items()))


def models_in(table):
    with Path(table).open(encoding="utf-8-sig") as file:
        return {row["Model"] for row in csv.DictReader(file)}


def test_a_researcher_gets_the_papers_tables(shell, tiny_llama):
    write_storms("data/sevir", {"train": 2, "val": 2, "test": 2}, frames=5, size=16)
    write_small_configs()
    # A folder of the hub's name stands in for the download.
    llama = Path(SMALL_LLAMA["source"])
    llama.parent.mkdir()
    llama.symlink_to(tiny_llama)
    has_openstl = find_spec("openstl") is not None

    for language, code in blocks("tutorial-sevir.md"):
        if language == "bash" and (has_openstl or "convlstm" not in code):
            shell(code)

    assert models_in("ablation/table3.csv") == set(ABLATION)
    rivals = {*OUR_RIVALS, *(OPENSTL_RIVALS if has_openstl else ())}
    assert models_in("comparison/table2.csv") == {"Persistence", "earthformer", "llmdiff", *rivals}
    for name in "ablation/figure7.png", "comparison/figure6.png", "comparison/table2.tex":
        assert Path(name).stat().st_size > 0

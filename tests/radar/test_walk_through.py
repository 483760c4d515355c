import re
import shlex
from pathlib import Path

import pytest
import xarray as xr

from openstl_llmdiff.core.settings import llama_sections
from openstl_llmdiff.engine import read_config

REPOSITORY = Path(__file__).parents[2]
PAGE = (REPOSITORY / "docs" / "own-radar.md").read_text(encoding="utf-8")
CONFIG = REPOSITORY / "configs" / "archive" / "knmi.py"


def test_the_page_shows_the_shipped_config_which_is_short():
    text = CONFIG.read_text()
    assert text.partition("\n")[2] in PAGE and len(text.splitlines()) <= 15


@pytest.mark.slow
def test_the_pages_commands_lead_from_knmis_files_to_a_forecast(
    test_data, tiny_llama, llmdiff, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/knmi").symlink_to(test_data / "archives" / "knmi")
    # The commands run as printed, on the shipped config cut to two updates a stage and one sampler step.
    model = read_config(CONFIG, {"model.sampling.steps": 1, "model.validation.steps": 1})["model"]
    for llama in llama_sections(model):
        llama.update(source=str(tiny_llama), layer=0)
    brief = {"max_epochs": 1, "max_iters": 2}
    Path("configs/archive").mkdir(parents=True)
    Path("configs/archive/knmi.py").write_text(
        f"_base_ = {str(CONFIG)!r}\nmodel = {model}\ntrain_cfg = {brief}\nstage1 = dict(train_cfg={brief})\n"
    )
    for line in "".join(re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        llmdiff(*shlex.split(line)[1:])

    forecast = xr.load_dataset("forecast.nc")
    assert forecast.rain_rate.shape == (2, 4, 382, 350)
    assert (forecast.rain_rate.notnull() == (forecast.no_coverage == 0)).all()
    assert Path("forecast.gif").read_bytes().startswith(b"GIF")

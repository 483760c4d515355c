from pathlib import Path

import pytest
from mmengine import Config

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.engine import read_config

SEVIR = Path(__file__).parents[2] / "configs" / "sevir" / "llmdiff.py"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["sevir/llmdiff.py", "configs/sevir/llmdiff.py"])
def test_a_shipped_config_is_found_by_name_unless_the_user_has_that_file(name):
    assert read_config(Path(name)) == read_config(SEVIR)
    Path(name).parent.mkdir(parents=True)
    Path(name).write_text("model = dict(type='Mine')")
    assert read_config(Path(name))["model"] == {"type": "Mine"}


def test_a_misspelt_config_gets_the_nearest_name():
    with pytest.raises(ConfigError, match=r"does not exist: .* such as radar_mini/unet\.py"):
        read_config(Path("radar-mini/unet.py"))


def test_a_users_config_inherits_from_a_shipped_one():
    Path("lab.py").write_text('_base_ = "{{$LLMDIFF_CONFIGS:}}/sevir/llmdiff.py"')
    Path("mine.py").write_text('_base_ = "lab.py"\ntrain_cfg = dict(max_epochs=7)')
    config = read_config(Path("mine.py"))
    assert (config["train_cfg"]["max_epochs"], config["model"]) == (7, read_config(SEVIR)["model"])


def test_a_data_root_may_be_a_long_list_of_files(tiny_config):
    files = [f"radar/2010/08/26/frame_{number:04}.h5" for number in range(200)]
    assert read_config(tiny_config, root=files)["train_dataloader"]["dataset"]["root"] == files


def test_the_config_that_users_are_told_to_copy_works_from_their_folder():
    name = "archive/knmi.py"
    Path("my.py").write_text((SEVIR.parents[1] / name).read_text())
    assert read_config(Path("my.py"))["model"] == read_config(Path(name))["model"]


def test_mmengine_reads_that_config_in_its_own_folder_without_our_variable(monkeypatch):
    monkeypatch.delenv("LLMDIFF_CONFIGS", raising=False)
    assert Config.fromfile(SEVIR.parents[1] / "archive" / "knmi.py").model.type == "FastLLMDiff"

"""The package as users get it: a wheel or a git URL, in an environment that cannot see the checkout."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = "-m", "pip", "--quiet", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"

# One process, since each takes seconds to import PyTorch. The demo gets fewer storms.
SESSION = """
import sys

import llmdiff_kernels
from openstl_llmdiff.cli import main
from openstl_llmdiff.engine import demo
from openstl_llmdiff.engine.config import shipped_configs

for place in demo.__file__, llmdiff_kernels.__file__, shipped_configs():
    assert str(place).startswith(sys.prefix), place
demo.TRAINING_EVENTS = {"train": 2, "val": 1, "test": 1}
main(["demo"])
main("test demo/llmdiff.py --steps 1 --out shipped.json".split())
main("train mine.py --work-dir mine".split())
"""
USERS_CONFIG = """
_base_ = "{{$LLMDIFF_CONFIGS:}}/demo/llmdiff.py"
load_from = "work_dirs/demo/model.pth"
model = dict(scale=dict(quantity="rain_rate"), sampling=dict(steps=1, members=2))
stage1 = dict(train_cfg=dict(max_epochs=1))
"""


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder):
    """Borrows our dependencies. A folder named in a .pth file does not bring its editable installs along."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "python", packages


def sources(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, without the files that git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
        call(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python, packages = environment(folder / "env")
    call(python, *PIP, "wheel", *OFFLINE, repository, cwd=folder)
    call(
        python,
        *PIP,
        "install",
        *OFFLINE,
        "--ignore-installed",
        "--no-compile",
        *folder.glob("*.whl"),
        cwd=folder,
    )
    return python, packages


def test_the_wheel_and_a_git_url_install_every_module_and_config(from_wheel, repository, tmp_path):
    python, from_git = environment(tmp_path / "env")
    url = f"git+{repository.as_uri()}"
    call(python, *PIP, "install", *OFFLINE, "--ignore-installed", "--no-compile", url, cwd=tmp_path)
    places = {
        "openstl_llmdiff": "openstl_llmdiff",
        "configs": "openstl_llmdiff/configs",
        "kernels/llmdiff_kernels": "llmdiff_kernels",
    }
    expected = {
        installed / name: content
        for source, installed in places.items()
        for name, content in sources(repository / source).items()
    }
    assert sources(from_wheel[1]) == sources(from_git) == expected
    assert python.with_name("llmdiff").is_file()


def test_the_commands_work_from_the_wheel_with_shipped_and_inherited_configs(from_wheel, tmp_path):
    import xarray as xr

    python, _packages = from_wheel
    (tmp_path / "mine.py").write_text(USERS_CONFIG)
    call(python, "-I", "-c", SESSION, cwd=tmp_path)
    assert (tmp_path / "work_dirs/demo/forecast.png").read_bytes().startswith(b"\x89PNG")
    assert "<script" in (tmp_path / "work_dirs/demo/map.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "shipped.json").read_text())["samples"] == 1

    np.save(tmp_path / "rain.npy", np.random.default_rng(0).gamma(1, 2, (4, 32, 32)))
    facts = "--units mm/h --pixel-km 2 --minutes 10 --start 2020-06-01T12:00"
    command = f"predict mine/model.pth rain.npy --out forecast.nc --ensemble {facts}"
    call(python.with_name("llmdiff"), *command.split(), cwd=tmp_path)
    with xr.open_dataset(tmp_path / "forecast.nc") as forecast:
        assert forecast.sizes["member"] == 2
        assert (forecast.rain_rate >= 0).all()

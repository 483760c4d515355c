"""The example of docs/architecture.md, run as it is printed."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from mmengine.registry import DATASETS, METRICS, MODELS

from openstl_llmdiff.cli import main

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    *code, config = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join(code))
    (tmp_path / "fading.py").write_text(config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("mine", None)
    for registry, name in (MODELS, "Fading"), (DATASETS, "NpyEvents"), (METRICS, "ExcessMetric"):
        registry.module_dict.pop(name, None)


def test_a_users_method_dataset_and_score_train_and_test(users_folder):
    events = np.full((2, 8, 64, 64), 102, np.uint8)
    events[:, 4:] = 51
    (users_folder / "events").mkdir()
    for split in "train", "val", "test":
        np.save(users_folder / "events" / f"{split}.npy", events)
    main(["train", "fading.py", "--cfg-options", "train_cfg.max_iters=2"])
    main(["test", "fading.py", "--out", "fading.json"])
    scores = json.loads((users_folder / "fading.json").read_text())
    assert scores["persistence"]["excess"] == pytest.approx(51 / 255)
    assert scores["forecast"]["excess"] < scores["persistence"]["excess"]

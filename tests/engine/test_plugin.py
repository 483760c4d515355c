import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.registry import MODELS
from mmengine.runner import Runner

from openstl_llmdiff.core.settings import llama_sections
from openstl_llmdiff.engine import read_config

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("loop", [{"by_epoch": True}, {"type": "UpdateLoop", "total_batch": 4}])
def test_a_users_own_runner_trains_validates_and_tests(tiny_config, trained, storms, tmp_path, loop):
    def loader(split):
        dataset = {"type": "SEVIRDataset", "root": storms, "split": split, "observed": 3, "predicted": 2}
        return {"batch_size": 2, "sampler": {"type": "DefaultSampler"}, "dataset": dataset}

    runner = Runner(
        model=read_config(tiny_config)["model"],
        work_dir=str(tmp_path),
        train_dataloader={k: v for k, v in loader("train").items() if k != "sampler" or "by_epoch" in loop},
        train_cfg={**loop, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "AdamW", "lr": 1e-3}},
        val_dataloader=loader("val"),
        val_cfg={},
        val_evaluator={"type": "CRPSMetric"},
        test_dataloader=loader("test"),
        test_cfg={},
        test_evaluator=[{"type": "MSEMetric"}, {"type": "CSIMetric", "field": "persistence"}],
        custom_hooks=[
            {"type": "LoadStage1Hook", "checkpoint": str(trained / "stage1.pth")},
            {"type": "WeightAverageHook"},
            {"type": "BestWeightsHook", "score": "forecast/crps"},
        ],
    )
    before = runner.model.denoiser.leave.weight.detach().clone()
    runner.train()
    assert not torch.equal(runner.model.denoiser.leave.weight, before)
    stage1 = torch.load(trained / "stage1.pth", weights_only=True)["state_dict"]
    torch.testing.assert_close(runner.model.stage1.state_dict(), stage1, rtol=0, atol=0, check_device=False)
    scores = runner.test()
    assert 0 < scores["forecast/mse"] < 1
    assert 0 < scores["persistence/csi_16"] < 1


@pytest.mark.parametrize("name", [str(p.relative_to(CONFIGS)) for p in sorted(CONFIGS.glob("[a-z]*/*.py"))])
def test_every_shipped_config_builds_a_model_that_fits_its_data(name, tiny_llama):
    config = read_config(CONFIGS / name)
    sources = set()
    for llama in llama_sections(config["model"]):
        sources.add((llama["source"], llama["layer"]))
        llama.update(source=str(tiny_llama), layer=0)
    wanted = (
        "huggyllama/llama-7b" if re.match("sevir/(?!llmdiff_fast)", name) else "HuggingFaceTB/SmolLM2-135M"
    )
    assert sources == ({(wanted, 15)} if re.search("llmdiff|llama|archive/", name) else set())
    if "OpenSTL" in config["model"].get("network", {}).get("type", ""):
        pytest.importorskip("openstl.models", reason="needs OpenSTL")
    with torch.device("meta" if "rainformer" in name else "cpu"):  # its weights take 750 MB
        shape = MODELS.build(config["model"]).shape
    for split in ("train", "val", "test"):
        dataset = config[f"{split}_dataloader"]["dataset"]
        assert (dataset["split"], dataset["observed"], dataset["predicted"]) == (
            split,
            shape.observed,
            shape.predicted,
        )
        assert dataset.get("augment", False) == (split == "train" and not name.startswith("demo/"))


def test_the_sevir_config_has_the_papers_recipe():
    config = read_config(CONFIGS / "sevir" / "llmdiff.py")
    assert (config["train_cfg"]["max_epochs"], config["train_cfg"]["total_batch"]) == (100, 64)
    assert config["param_scheduler"]["warmup"] == 0.2
    for stage, score in (config["stage1"], "forecast/mse"), (config, "forecast/crps"):
        assert {"type": "BestWeightsHook", "score": score, "patience": 20} in stage["custom_hooks"]


def test_the_package_imports_without_triton_and_leaves_slow_libraries_for_later():
    program = (
        "import sys; sys.modules['triton'] = None; import openstl_llmdiff.cli;"
        "import openstl_llmdiff.integrations.openstl;"
        "print(*{'diffusers', 'lightning', 'matplotlib', 'openstl', 'pandas', 'pytorch_lightning',"
        "'netCDF4', 'pysteps', 'transformers.models.llama', 'xarray'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == ""

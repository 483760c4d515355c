import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, LOOPS, METRICS, MODELS, PARAM_SCHEDULERS, DefaultScope, Registry
from mmengine.runner import Runner

from openstl_llmdiff.core.errors import InputError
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


@pytest.fixture
def another_package(monkeypatch):
    """It has registered our names in the root, for types that cannot be built."""
    taken = {
        HOOKS: ["BestWeightsHook", "WeightAverageHook"],
        LOOPS: ["UpdateLoop"],
        METRICS: ["MSEMetric"],
        MODELS: ["DeterministicNowcast"],
        PARAM_SCHEDULERS: ["WarmupCosineLR"],
    }
    for registry, names in taken.items():
        for name in names:
            monkeypatch.setitem(registry.module_dict, name, type(name, (), {}))


@pytest.mark.usefixtures("another_package")
def test_our_configs_get_our_types_beside_another_packages(run_small, small_config, tmp_path, capsys):
    assert run_small().exists()
    config = read_config(small_config, {"work_dir": str(tmp_path / "stock"), "train_cfg.max_iters": 1})
    config["val_dataloader"]["sampler"] = {"type": "DefaultSampler"}
    config["default_hooks"] = {"checkpoint": None}
    with DefaultScope.overwrite_default_scope("mmengine"):  # which undoes the runner's scope afterwards
        runner = Runner.from_cfg(config)
        runner.train()
    assert type(runner.val_evaluator.metrics[0]).__module__.startswith("openstl_llmdiff")
    assert "Failed to search registry" not in capsys.readouterr().out


def test_scoped_names_describe_the_same_run(run_small, tmp_path, assert_same_weights):
    scoped = {
        "model.type": "openstl_llmdiff.DeterministicNowcast",
        "train_dataloader.dataset.type": "openstl_llmdiff.SEVIRDataset",
        "train_cfg.type": "openstl_llmdiff.UpdateLoop",
        "optim_wrapper.constructor": "openstl_llmdiff.PositionRateConstructor",
        "param_scheduler.type": "openstl_llmdiff.WarmupCosineLR",
        "val_evaluator.0.type": "openstl_llmdiff.MSEMetric",
        "custom_hooks.1.type": "openstl_llmdiff.BestWeightsHook",
    }
    plain = run_small()
    assert run_small(scoped) == plain
    through_the_root = {key: name.replace("openstl_llmdiff", "mmengine") for key, name in scoped.items()} | {
        "model.network.type": "mmengine.Blend",
        "optim_wrapper.optimizer.type": "mmengine.AdamW",
    }
    assert_same_weights(run_small(through_the_root, folder=tmp_path / "root"), plain)


def test_default_scope_finds_another_packages_types_beside_ours(run_small, monkeypatch):
    calls = []
    monkeypatch.setattr(HOOKS, "_children", dict(HOOKS.children))
    theirs = Registry("hook", parent=HOOKS, scope="lab")
    theirs.register_module("Notes", module=type("Notes", (Hook,), {"after_train": calls.append}))
    hooks = [{"type": "Notes"}, {"type": "WeightAverageHook"}]
    with DefaultScope.overwrite_default_scope("mmengine"):
        run_small({"default_scope": "lab", "custom_hooks": hooks})
    assert len(calls) == 1


def test_mmengines_default_hooks_work_also_after_a_resume_within_an_epoch(run_small, tmp_path, capsys):
    hooks = {"logger": {"type": "LoggerHook", "interval": 1}, "checkpoint": {"interval": 2}}
    run_small({"train_cfg.max_iters": 4})
    assert "Epoch(train)" not in capsys.readouterr().out
    run_small({"default_hooks": hooks}, resume=True)
    log = capsys.readouterr().out
    assert re.search(r"Epoch\(train\) \[2\]\[2/3\] .*lr: .* eta: .* loss: 0\.\d+", log)
    assert re.search(r"Epoch\(val\) .*forecast/mse: 0\.\d+", log)
    assert (tmp_path / "epoch_2.pth").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"model.network.type": "unwanted.Network"},
        {"train_dataloader.dataset.type": "unwanted.Dataset"},
        {"default_hooks.logger.type": "unwanted.Hook"},
        {"default_scope": "unwanted"},
    ],
)
def test_a_name_that_is_not_registered_is_not_imported(run_small, tmp_path, monkeypatch, options):
    (tmp_path / "unwanted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"'unwanted.*', which is not registered"):
        run_small(options)
    assert "unwanted" not in sys.modules


TILED = [path for path in sorted(CONFIGS.glob("[a-z]*/*.py")) if path.parent.name != "radar_days"]


@pytest.mark.parametrize("name", [str(path.relative_to(CONFIGS)) for path in TILED])
def test_every_tiled_config_builds_a_model_that_fits_its_data(name, tiny_llama):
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
        pytest.importorskip("openstl", reason="needs OpenSTL")
    with torch.device("cpu" if sources else "meta"):  # a LLaMA layer is read from its file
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


@pytest.mark.slow
def test_the_package_imports_without_triton_and_leaves_slow_libraries_for_later():
    program = (
        "import sys; sys.modules['triton'] = None; import openstl_llmdiff.cli;"
        "import openstl_llmdiff.integrations.openstl;"
        "print(*{'diffusers', 'lightning', 'matplotlib', 'openstl', 'pandas', 'pytorch_lightning',"
        "'netCDF4', 'pysteps', 'transformers.models.llama', 'xarray'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == ""


def test_a_file_that_a_users_hook_lacks_is_not_blamed_on_the_work_directory(run_small, monkeypatch, tmp_path):
    class Reading(Hook):
        def __init__(self):
            (tmp_path / "absent.txt").read_text()

    monkeypatch.setitem(HOOKS.module_dict, "Reading", Reading)
    with pytest.raises(FileNotFoundError, match=r"absent\.txt"):
        run_small({"custom_hooks": [{"type": "Reading"}]})

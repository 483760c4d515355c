"""The types that a config can name, in mmengine registries of the scope `openstl_llmdiff`.

A type's module is imported when the type is first asked for, so a forecast never loads the training stack.
mmengine looks for a scope's registries in `<scope>.registry`, which is why this file is not in `core`.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import mmengine.registry as root
from mmengine.registry import Registry

SCOPE = "openstl_llmdiff"


class LazyRegistry(Registry):
    """A child of one of mmengine's root registries.

    Our own names come first here. The root serves them too, unless another package has registered the name.

    Args:
        parent: The root registry.
        types: For each name, its `module:attribute` within this package.
    """

    def __init__(self, parent: Registry, types: Mapping[str, str]) -> None:
        super().__init__(parent.name, parent=parent, scope=SCOPE)
        self.types = types
        # An entry in the root would make a later package's registration of that name fail.
        # So the root gets none, and is taught to fall back on us.
        self._get_from_root = parent.get
        parent.get = self._get_from_root_or_ours

    def get(self, key: str) -> Any:
        """Look a type up as mmengine does, which as a last resort imports `key` as a dotted name."""
        return self.find(key) or super().get(key)

    def find(self, key: object) -> Any:
        """The registered type named `key`, with or without its scope, or None. No other code is imported."""
        if not isinstance(key, str):
            return None
        scope, name = self.split_scope_key(key)
        if scope in (None, SCOPE):
            return self._ours(name) or self.parent.module_dict.get(name)
        if scope == self.parent.scope:
            return self.parent.module_dict.get(name) or self._ours(name)
        sibling = self.parent.children.get(scope)
        return None if sibling is None else sibling.module_dict.get(name)

    def _ours(self, name: str) -> Any:
        if name in self.types:
            return resolve_name(f"{SCOPE}.{self.types[name]}")
        return self.module_dict.get(name)

    def _get_from_root_or_ours(self, key: str) -> Any:
        return self._get_from_root(key) or self.find(key)


MODELS = LazyRegistry(
    root.MODELS,
    {
        # Methods
        "CorrectedExtrapolation": "methods.extrapolation.method:CorrectedExtrapolation",
        "DeterministicNowcast": "methods.deterministic:Deterministic",
        "Extrapolation": "methods.extrapolation.method:Extrapolation",
        "FastLLMDiff": "methods.llmdiff_fast.method:FastLLMDiff",
        "LLMDiff": "methods.llmdiff.method:LLMDiff",
        "PystepsExtrapolation": "methods.pysteps:PystepsExtrapolation",
        "PystepsSTEPS": "methods.pysteps:PystepsSTEPS",
        "SavedForecasts": "methods.saved:SavedForecasts",
        "RainNowcast": "methods.rain.method:RainNowcast",
        # Networks
        "CuboidDenoiser": "methods.networks.builders:cuboid_denoiser",
        "Earthformer": "methods.networks.builders:earthformer",
        "NowcastUNet": "methods.networks.builders:unet",
        "OpenSTLConvLSTM": "methods.openstl.recurrent:ConvLSTM",
        "OpenSTLE3DLSTM": "methods.openstl.recurrent:E3DLSTM",
        "OpenSTLPhyDNet": "methods.openstl.recurrent:PhyDNet",
        "OpenSTLPredRNN": "methods.openstl.recurrent:PredRNN",
        "OpenSTLSimVP": "methods.openstl.simvp:SimVP",
        "Rainformer": "methods.networks.builders:rainformer",
    },
)
DATASETS = LazyRegistry(
    root.DATASETS,
    {
        "ArchiveDataset": "data.archive:ArchiveDataset",
        "CompositeDataset": "data.composites:CompositeDataset",
        "OpenSTLExportDataset": "data.export:OpenSTLExportDataset",
        "SEVIRDataset": "data.sevir:SEVIRDataset",
    },
)
METRICS = LazyRegistry(
    root.METRICS,
    {
        "CRPSMetric": "evaluation.metrics:CRPSMetric",
        "CSIMetric": "evaluation.metrics:CSIMetric",
        "LossMetric": "engine.validation:LossMetric",
        "MSEMetric": "evaluation.metrics:MSEMetric",
        "ThresholdMetric": "evaluation.metrics:ThresholdMetric",
        "VerificationMetric": "evaluation.metrics:VerificationMetric",
    },
)
HOOKS = LazyRegistry(
    root.HOOKS,
    {
        "BestWeightsHook": "engine.hooks.weights:BestWeightsHook",
        "LoadStage1Hook": "engine.hooks.weights:LoadStage1Hook",
        "ProgressHook": "engine.hooks.progress:ProgressHook",
        "TeacherForcingHook": "methods.openstl.teacher_forcing:TeacherForcingHook",
        "TimeLimitHook": "engine.hooks.time_limit:TimeLimitHook",
        "WeightAverageHook": "engine.hooks.weights:WeightAverageHook",
    },
)
LOOPS = LazyRegistry(root.LOOPS, {"UpdateLoop": "engine.loop:UpdateLoop"})
OPTIMIZERS = LazyRegistry(root.OPTIMIZERS, {"ConvMuon": "engine.muon:ConvMuon"})
PARAM_SCHEDULERS = LazyRegistry(
    root.PARAM_SCHEDULERS, {"WarmupCosineLR": "engine.optimisation:WarmupCosineLR"}
)
OPTIM_WRAPPER_CONSTRUCTORS = LazyRegistry(
    root.OPTIM_WRAPPER_CONSTRUCTORS,
    {"PositionRateConstructor": "engine.optimisation:PositionRateConstructor"},
)

# With ours as the default scope, mmengine warns of each of its registries in which we have no child.
for _parent in vars(root).values():
    if isinstance(_parent, Registry) and SCOPE not in _parent.children:
        Registry(_parent.name, parent=_parent, scope=SCOPE)

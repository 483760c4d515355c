"""The checkpoint that a run starts from, `load_from`. It is known by its hash, so it may move or go."""

from pathlib import Path
from typing import Any

from openstl_llmdiff.checkpoints.format import read_checkpoint
from openstl_llmdiff.checkpoints.model_settings import require_same_model
from openstl_llmdiff.checkpoints.state import load_weights
from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.files import file_hash
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.methods import Method

_HASH = "load_from_sha256"


def source_of(config: Settings) -> Path | None:
    return Path(str(config["load_from"])).expanduser() if config.get("load_from") else None


def with_source_hash(config: Settings, stored: Settings | None, needed: bool) -> dict[str, Any]:
    """`config` as checkpoints record it. `stored` is the config of the run in the work directory, if any.

    The file is `needed` until the last stage has weights of its own in the work directory.
    """
    source, theirs = source_of(config), stored and stored.get(_HASH)
    if source is None:
        ours = None
    elif stored and not needed and (source == source_of(stored) or not source.exists()):
        ours = theirs or "unknown"
    elif source.is_file():
        ours = file_hash(source)
    else:
        raise CheckpointError(f"load_from is {source}, which is not a file: name a run's model.pth.")
    if stored and ours != theirs:
        start = f"{stored['load_from']} (sha256 {theirs[:12]})" if theirs else "random weights"
        raise CheckpointError(
            f"{config['work_dir']} holds a run that started from {start}, and load_from is "
            f"{'another file' if source else 'not set'}: give the run's own, or another --work-dir."
        )
    return {**config, _HASH: ours} if ours else dict(config)


def load_source(model: Method, settings: Settings, source: Path) -> bool:
    """Returns whether the weights were trained on a partial download."""
    checkpoint = read_checkpoint(source)
    require_same_model(settings, checkpoint, source, any_scale=True)
    load_weights(model, checkpoint, source)
    return checkpoint["partial_training"]

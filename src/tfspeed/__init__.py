"""Make TensorFlow training faster without changing its data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfspeed.autotune.optimize import optimize as optimize
    from tfspeed.diagnosis.explain import explain as explain
    from tfspeed.inference.compress import compress as compress
    from tfspeed.inference.surgery.channels import prune_channels as prune_channels
    from tfspeed.inference.surgery.folding import fold_batch_norm as fold_batch_norm
    from tfspeed.inference.surgery.pruning import GradualPruning as GradualPruning
    from tfspeed.inference.surgery.quantization_aware import quantization_aware as quantization_aware
    from tfspeed.interactive.enabling import enable as enable
    from tfspeed.records.load import load as load
    from tfspeed.records.pack import pack as pack
    from tfspeed.training.recipes.batch_size import find_batch_size as find_batch_size
    from tfspeed.training.recipes.learning_rate import find_learning_rate as find_learning_rate
    from tfspeed.training.recipes.progressive import ProgressiveAugmentation as ProgressiveAugmentation
    from tfspeed.training.recipes.progressive import ProgressiveResizing as ProgressiveResizing
    from tfspeed.training.recipes.progressive import ProgressiveSampling as ProgressiveSampling
    from tfspeed.training.tune import tune as tune

# All that is public. Each is imported on first use, because it imports TensorFlow, which takes seconds.
_HOMES = {
    "enable": "interactive.enabling",
    "optimize": "autotune.optimize",
    "explain": "diagnosis.explain",
    "tune": "training.tune",
    "find_batch_size": "training.recipes.batch_size",
    "find_learning_rate": "training.recipes.learning_rate",
    "ProgressiveAugmentation": "training.recipes.progressive",
    "ProgressiveResizing": "training.recipes.progressive",
    "ProgressiveSampling": "training.recipes.progressive",
    "pack": "records.pack",
    "load": "records.load",
    "compress": "inference.compress",
    "fold_batch_norm": "inference.surgery.folding",
    "prune_channels": "inference.surgery.channels",
    "GradualPruning": "inference.surgery.pruning",
    "quantization_aware": "inference.surgery.quantization_aware",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfspeed' has no attribute {name!r}")
    from tfspeed.requirements import NO_TENSORFLOW, has_tensorflow

    if not has_tensorflow():
        raise ImportError(NO_TENSORFLOW, name="tensorflow")
    return getattr(importlib.import_module(f"tfspeed.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """Carry out `%load_ext tfspeed`, which is `enable()` unless that has been called."""
    __getattr__("enable")  # which says so if TensorFlow is missing
    importlib.import_module("tfspeed.interactive.enabling").load_extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Carry out `%unload_ext tfspeed`, which disables the session."""
    importlib.import_module("tfspeed.interactive.enabling").unload_extension()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

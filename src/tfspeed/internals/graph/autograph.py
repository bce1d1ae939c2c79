"""Name the places where TensorFlow runs `for batch in dataset`. Imports nothing until asked."""

import importlib
from types import ModuleType

LOOP_FUNCTION = "_general_purpose_scan"


def loop_module() -> ModuleType:
    return importlib.import_module("tensorflow.python.data.ops.dataset_autograph")


def iterator_class() -> type:
    return importlib.import_module("tensorflow.python.data.ops.iterator_ops").OwnedIterator


def callee_check() -> tuple[ModuleType, str]:
    """Return the function to which AutoGraph first shows each function that converted code calls."""
    return importlib.import_module("tensorflow.python.autograph.impl.conversion"), "is_in_allowlist_cache"


def leave_unconverted(function: object) -> None:
    """Mark a function as `tf.autograph.experimental.do_not_convert` marks its wrapper."""
    vars(function)["autograph_info__"] = None

"""Name the places where TensorFlow runs `for batch in dataset`. Imports nothing until asked."""

import importlib
from types import FunctionType, ModuleType
from typing import Any

LOOP_FUNCTION = "_general_purpose_scan"


def loop_module() -> ModuleType:
    return importlib.import_module("tensorflow.python.data.ops.dataset_autograph")


def iterator_class() -> type:
    return importlib.import_module("tensorflow.python.data.ops.iterator_ops").OwnedIterator


def callee_check() -> tuple[ModuleType, str]:
    """Return the function to which AutoGraph first shows each function that converted code calls."""
    return importlib.import_module("tensorflow.python.autograph.impl.conversion"), "is_in_allowlist_cache"


def callee_verdict() -> tuple[ModuleType, str]:
    """Return the function that AutoGraph tells of a callee that it leaves unconverted from now on."""
    return callee_check()[0], "cache_allowlisted"


def as_written(function: Any) -> Any:
    """Return the function inside a wrapper of `do_not_convert`. Any other is returned as it is."""
    is_wrapper = type(function) is FunctionType and function.__code__.co_qualname.startswith(
        "do_not_convert."
    )
    return getattr(function, "__wrapped__", function) if is_wrapper else function


def leave_unconverted(function: object) -> None:
    """Mark a function as `tf.autograph.experimental.do_not_convert` marks its wrapper."""
    vars(function)["autograph_info__"] = None

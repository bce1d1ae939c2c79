"""Tell the calls whose input is a few batches of plain arrays, and give them those without tf.data."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters import train_function
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import ARRAY_ARGUMENTS, FitInput
from tfspeed.internals.keras import array_feed
from tfspeed.internals.keras.keras_models import has_strategy, overrides

# Beyond these, Keras's pipeline may repay its start: it gathers whole batches, while the model computes.
_MOST_BATCHES, _MOST_ROWS, _MOST_BYTES = 8, 2048, 64 << 20
_TYPES = (tf.bool, tf.float16, tf.float32, tf.float64, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8)
# By TensorFlow's types and by NumPy's, which also tell the order of the bytes.
_ITEM_SIZES = {key: each.size for each in _TYPES for key in (each, np.dtype(each.as_numpy_dtype))}
# The arguments that Keras passes on to its data adapter.
_FOR_THE_ADAPTER = (*ARRAY_ARGUMENTS, "class_weight", "batch_size")


def count_batches(call: ModelCall) -> int | None:
    """Return the number of batches in the call's input, or None unless an `ArrayFeed` can give them."""
    if _count_batches not in call.memo:
        call.memo[_count_batches] = _count_batches(call)
    return call.memo[_count_batches]


def _count_batches(call: ModelCall) -> int | None:
    given = call.arguments
    parts = [part for name in ARRAY_ARGUMENTS if given.get(name) is not None for part in _leaves(given[name])]
    if given.get("x") is None or not all(map(_is_plain_array, parts)) or not _has_plain_options(call):
        return None
    rows, batches = parts[0].shape[0], FitInput({**given, "steps_per_epoch": _steps(call)}).length or 0
    size = sum(_ITEM_SIZES[part.dtype] * math.prod(part.shape) for part in parts)
    is_small = batches <= _MOST_BATCHES and rows <= _MOST_ROWS and size <= _MOST_BYTES
    return batches if is_small and array_feed.is_supported() and not has_strategy(call.model) else None


def without_pipeline(call: ModelCall) -> ModelCall | None:
    """Return the call with its batches ready, or None if Keras is to read the input in its usual way."""
    if count_batches(call) is None:
        return None
    given = {name: call.arguments.get(name) for name in _FOR_THE_ADAPTER}
    shuffle = call.method == "fit" and call.arguments.get("shuffle", True)
    try:
        feed = array_feed.ArrayFeed(_needs_tf_iterator(call), **given, steps=_steps(call), shuffle=shuffle)
    except (ValueError, TypeError, FloatingPointError, RuntimeWarning):
        return None  # A mistake of the script's, or a cast that overflows, is for Keras to report.
    return call.with_arguments(x=feed)


def _leaves(value: Any) -> Iterator[Any]:
    """Yield what lists, tuples and dicts with names hold. Any other container, or an empty one, is a leaf."""
    if type(value) is dict and value and all(type(key) is str for key in value):
        value = list(value.values())
    if type(value) in (list, tuple) and value:
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _is_plain_array(part: Any) -> bool:
    is_dense = type(part) in array_feed.ARRAY_TYPES
    return is_dense and part.dtype in _ITEM_SIZES and len(part.shape) > 0 and all(part.shape)


def _steps(call: ModelCall) -> Any:
    return call.arguments.get("steps_per_epoch" if call.method == "fit" else "steps")


def _has_plain_options(call: ModelCall) -> bool:
    given = call.arguments
    weights = given.get("class_weight")
    return (
        all(count is None or _is_count(count) for count in (given.get("batch_size"), _steps(call)))
        and type(given.get("shuffle", True)) is bool
        and (weights is None or (type(weights) is dict and given.get("y") is not None))
        # Keras splits the arrays before it makes an adapter.
        and not given.get("validation_split")
        # That is a subclass's `evaluate` passing on a validation, whose iterator `fit` has made.
        and "_use_cached_eval_dataset" not in given
    )


def _is_count(value: object) -> bool:
    return type(value) in (int, np.int32, np.int64) and 0 < value < 1 << 31  # type: ignore[operator]


def _needs_tf_iterator(call: ModelCall) -> bool:
    """Return whether the iterator may go to other code than Keras's function for single steps."""
    if call.method == "predict":
        return False  # It takes the batches from the iterator itself.
    model, kind = call.model, "train" if call.method == "fit" else "test"
    function = getattr(model, f"{kind}_function")
    return (
        bool(call.arguments.get("callbacks"))  # One may compile again, or replace the function.
        or model.steps_per_execution != 1
        or overrides(model, keras.Model, f"make_{kind}_function")
        or not (function is None or train_function.is_made_by_keras(function))
    )

"""Spare each step the work that Keras does for callbacks which are not there."""

import traceback
from collections.abc import Callable
from typing import Any

import keras

from tfspeed.internals.keras.keras_models import overrides

_ENDS = ("on_batch_end", "on_train_batch_end", "on_test_batch_end", "on_predict_batch_end")


def calling(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """Return the list that is now calling one of this callback's hooks."""
    held = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    lists = (each for each in held if each is not None and type(each) is keras.callbacks.CallbackList)
    return next((each for each in lists if any(callback is other for other in each.callbacks)), None)


def skip_unread_logs(listed: keras.callbacks.CallbackList) -> None:
    """Have the ends of batches announced at once and without logs, as long as no callback reads those.

    Keras hands each step's logs to a pool of threads, which turns them into Python's numbers.
    """
    if any(map(_reads_logs, listed.callbacks)):
        vars(listed).pop("_async_dispatch", None)
    else:
        vars(listed)["_async_dispatch"] = _without_logs


def _without_logs(announce: Callable[[int, Any], None], batch: int, logs: Any) -> None:
    announce(batch, None)


def _reads_logs(callback: keras.callbacks.Callback) -> bool:
    kind = keras.callbacks.Callback
    if type(callback) is keras.callbacks.ProgbarLogger and callback.verbose != 1:
        kind = keras.callbacks.ProgbarLogger  # It only counts the batches.
    return any(overrides(callback, kind, hook) for hook in _ENDS)

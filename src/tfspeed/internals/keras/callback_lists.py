"""Spare each step the work that Keras does for callbacks which are not there."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import keras

from tfspeed.internals.keras.attributes import overrides

_ENDS = ("on_train_batch_end", "on_test_batch_end", "on_predict_batch_end")


def calling(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """Return the list that is now calling one of this callback's hooks."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname.startswith("CallbackList."):
            listed = frame.f_locals["self"]
            return listed if any(callback is other for other in listed.callbacks) else None
    return None


def skip_unread_logs(listed: keras.callbacks.CallbackList) -> None:
    """Have the ends of batches announced without logs, unless a callback reads those.

    Keras turns each step's logs into Python's numbers, for which it also has to wait for an accelerator.
    """
    restore(listed)
    for hook in _ENDS:
        announce = getattr(listed, f"_{hook}", None)
        if announce is not None and not any(_reads_logs(callback, hook) for callback in listed.callbacks):
            vars(listed)[f"_{hook}"] = functools.partial(_without_logs, announce)
            # Nothing is left to wait for, so a hand-over to Keras's thread for callbacks would only cost.
            vars(listed)[f"_async_{hook.split('_')[1]}"] = False


def restore(listed: keras.callbacks.CallbackList) -> None:
    for hook in _ENDS:
        vars(listed).pop(f"_{hook}", None)


def _without_logs(announce: Callable[[int, Any], None], batch: int, logs: Any = None) -> None:
    announce(batch, None)


def _reads_logs(callback: keras.callbacks.Callback, hook: str) -> bool:
    kind = type(callback)
    is_quiet_bar = kind is keras.callbacks.ProgbarLogger and (callback.verbose != 1 or "predict" in hook)
    saves_by_epoch = kind is keras.callbacks.ModelCheckpoint and callback.save_freq == "epoch"
    base = kind if is_quiet_bar or saves_by_epoch else keras.callbacks.Callback
    return overrides(callback, base, hook) or ("train" in hook and overrides(callback, base, "on_batch_end"))

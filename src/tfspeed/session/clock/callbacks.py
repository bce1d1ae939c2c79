"""Time the callbacks and the validation of Keras, on any backend."""

import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from tfspeed.experiment.job_clock import VALIDATION, Account, JobClock, of_callback
from tfspeed.internals.patches import Original, Undo, patch
from tfspeed.session.participant import Patch

_ADDED_BY_KERAS = ("History", "ProgbarLogger")


class CallbackTimer:
    """Charges each callback by its class. No list of callbacks is changed, since it may be the script's."""

    def __init__(self, clock: JobClock) -> None:
        self._clock = clock
        self._before_validation: Account | None = None
        # The hooks of each batch are patched only once a script turns out to have callbacks.
        self._of_batches: list[tuple[type, str]] = []
        self._undos: list[Undo] = []

    def patches(self, callback_list: type) -> Iterator[Patch]:
        """Yield the patches of a Keras's class `CallbackList`."""
        for name, method in list(vars(callback_list).items()):
            is_hook = name.lstrip("_").startswith(("on_", "call_batch_hook_helper"))  # the latter in Keras 2
            if is_hook and "callbacks" in inspect.unwrap(method).__code__.co_names:
                if "batch" in name:
                    self._of_batches.append((callback_list, name))
                else:
                    yield callback_list, name, self._call_each
        yield callback_list, "__init__", self._make_list
        yield callback_list, "on_test_begin", self._begin_validation
        yield callback_list, "on_test_end", self._end_validation

    def stop(self) -> None:
        self._of_batches.clear()
        while self._undos:
            self._undos.pop()()

    def _make_list(self, original: Original, listed: Any, /, *args: Any, **kwargs: Any) -> None:
        original(listed, *args, **kwargs)
        self._call_each(id, listed)

    def _call_each(self, original: Original, listed: Any, /, *args: Any, **kwargs: Any) -> Any:
        for callback in listed.callbacks:
            if _is_the_scripts(type(callback).__module__, type(callback).__name__):
                while self._of_batches:
                    self._undos.append(patch(*self._of_batches.pop(), self._call_each, hidden=True))
                return original(_TimedList(listed, self._clock), *args, **kwargs)
        return original(listed, *args, **kwargs)

    def _begin_validation(self, original: Original, /, *args: Any, **kwargs: Any) -> None:
        if (earlier := self._clock.enter(VALIDATION)) is not None:
            self._before_validation = earlier
        original(*args, **kwargs)

    def _end_validation(self, original: Original, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if self._clock.account is VALIDATION and threading.get_ident() == self._clock.thread:
            self._clock.leave(self._before_validation)


class _TimedList:
    """Stands in for a `CallbackList` in a method that loops over its callbacks, and times each turn."""

    __slots__ = ("_clock", "_listed")

    def __init__(self, listed: Any, clock: JobClock) -> None:
        self._listed, self._clock = listed, clock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listed, name)

    @property
    def callbacks(self) -> Iterator[Any]:
        for callback in self._listed.callbacks:
            kind = type(callback)
            is_timed = _is_the_scripts(kind.__module__, kind.__name__)
            earlier = self._clock.enter(of_callback(kind.__name__)) if is_timed else None
            try:
                yield callback
            finally:
                self._clock.leave(earlier)


@functools.cache
def _is_the_scripts(module: str, name: str) -> bool:
    package = module.partition(".")[0]
    return package != "tfspeed" and not (package in ("keras", "tf_keras") and name in _ADDED_BY_KERAS)

"""Time the calls of tf.functions, and tell their compiling from their work."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from tfspeed.experiment.job_clock import COMPILE, STEP, VALIDATION, Account, JobClock
from tfspeed.failures import Guard
from tfspeed.internals import timed_functions
from tfspeed.internals.patches import Original
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.session.clock.graph_waits import GraphWaitTimer
from tfspeed.session.dispatch import is_ours

# XLA compiles nothing in less, so a quicker call had shapes that it had seen.
_LEAST_XLA_SECONDS = 0.005


@dataclass
class _CallTimes:
    """The calls of one tf.function, without their tracing."""

    xla: bool
    reads_input: bool  # in its graph, where the wait cannot be seen
    place: Place | None = None  # where the script has defined it
    trains: bool = False
    traces: int = 0
    shapes: set[object] = field(default_factory=set)
    first_calls: int = 0
    later_calls: int = 0
    later_seconds: float = 0.0


@dataclass
class FirstCall:
    """The first call of a function for one trace or, under XLA, for one shape. It also compiles a graph."""

    times: _CallTimes
    account: Account
    seconds: float

    @property
    def compiling_seconds(self) -> float:
        """How much longer it took than other calls. A single call may be the whole training."""
        times = self.times
        if not times.later_calls:
            return self.seconds if times.xla and times.first_calls > 1 else 0.0
        return max(self.seconds - times.later_seconds / times.later_calls, 0)


class FunctionTimer:
    """Its `call` runs in every step, so it takes no hook's way through the dispatcher."""

    def __init__(self, clock: JobClock, on_own_step: Callable[[bool], None]) -> None:
        """`on_own_step` hears of each training step outside `fit`, and whether that read its own batch."""
        self.first_calls: list[FirstCall] = []
        self.reading_seconds = 0.0  # in later calls of steps that read their own batches
        self.traced_a_gradient = False
        self.waits = GraphWaitTimer(clock)
        self._clock, self._on_own_step = clock, on_own_step
        self._guard = Guard("timing a tf.function", "The report may count compiling as steps.")
        self._by_function: weakref.WeakKeyDictionary[Any, _CallTimes] = weakref.WeakKeyDictionary()
        self._latest: Callable[[], Any] = lambda: None  # a weak reference to the function of `_times`
        self._times = _CallTimes(False, False)

    def trace(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        earlier = self._clock.enter(COMPILE)
        try:
            return original(*args, **kwargs)
        finally:
            self._latest = lambda: None
            self._clock.leave(earlier)

    def call(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        clock = self._clock
        if is_ours() or get_ident() != clock.thread:
            return original(function, *args, **kwargs)
        earlier = None if clock.account is STEP else clock.enter(STEP)
        account, spent = clock.account, clock.seconds
        if account is not STEP and account is not VALIDATION:
            return original(function, *args, **kwargs)
        before = spent[account] + (clock.now() - clock.since)
        try:
            return original(function, *args, **kwargs)
        finally:
            seconds, times = spent[account] + (clock.now() - clock.since) - before, self._times
            if self.waits.total is not None and account is STEP:
                seconds -= self.waits.collect(seconds)
            if function is self._latest() and not (times.xla and seconds > _LEAST_XLA_SECONDS):
                is_first = False
            else:
                is_first = self._is_first(function, (args, kwargs), seconds)
                times = self._times
            if is_first:
                times.first_calls += 1
                self.first_calls.append(FirstCall(times, account, seconds))
            else:
                times.later_calls += 1
                times.later_seconds += seconds
                if times.reads_input and account is STEP:
                    self.reading_seconds += seconds
            if earlier is not None:
                clock.leave(earlier)
                if times.trains:
                    self._on_own_step(times.reads_input)

    def _is_first(self, function: Any, arguments: Any, seconds: float) -> bool:
        """Make this the latest function, and return whether the call had to compile it."""
        with self._guard:
            if (times := self._by_function.get(function)) is None:
                xla = timed_functions.is_compiled_by_xla(function)
                times = self._by_function[function] = _CallTimes(
                    xla, _reads_input(function, arguments[0]), _place_of(function)
                )
            times.reads_input &= not self.waits.times(function)
            self._latest, self._times = weakref.ref(function), times
            traces, times.traces = times.traces, function.experimental_get_tracing_count()
            if is_first := traces != times.traces:
                times.trains, self.traced_a_gradient = times.trains or self.traced_a_gradient, False
            if times.xla and seconds > _LEAST_XLA_SECONDS:
                parts = sys.modules["tensorflow"].nest.flatten(arguments)
                shapes = tuple(tuple(part.shape) for part in parts if getattr(part, "ndim", None))
                is_first |= shapes not in times.shapes
                times.shapes.add(shapes)
            return is_first
        return False


def _place_of(function: Any) -> Place | None:
    code = getattr(function.python_function, "__code__", None)
    return Place(code.co_filename, code.co_firstlineno) if code and is_users(code.co_filename) else None


def _reads_input(function: Any, args: tuple[Any, ...]) -> bool:
    """Return whether the function is given a dataset or an iterator. tfspeed's own loops time their waits."""
    data = sys.modules["tensorflow"].data
    is_own = str(getattr(function.python_function, "__module__", "")).startswith("tfspeed.")
    return not is_own and any(isinstance(value, data.Dataset | data.Iterator) for value in args)

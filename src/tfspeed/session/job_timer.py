"""Put a clock on each part of a script's run, and judge the job by where its wall time went."""

import collections
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.experiment import job_clock, policy
from tfspeed.experiment.job_clock import COMPILE, INPUT, OTHER, SEARCH, STARTUP, STEP, VALIDATION, Account
from tfspeed.internals import timed_functions
from tfspeed.internals.patches import Original
from tfspeed.report.parts.job_time import JobTime, TimeSummary, Wait
from tfspeed.report.parts.training import Training
from tfspeed.report.record import Report
from tfspeed.session.input_time import InputTime
from tfspeed.session.participant import CompiledCall, DatasetRead, Library, Participant, Patch

# XLA compiles nothing in less, so a quicker call had shapes that it had seen.
_LEAST_XLA_SECONDS = 0.005
# A step that reads its own batches is taken to wait for them if the input alone takes this share of its time.
_SHARE_THAT_SETS_THE_PACE = 0.7


@dataclass
class _CallTimes:
    """The calls of one tf.function, without their tracing. A first call also compiles a graph."""

    account: Account
    xla: bool
    reads_input: bool  # in its graph, where the wait cannot be seen
    traces: int = 0
    shapes: set[object] = field(default_factory=set)
    firsts: list[float] = field(default_factory=list)
    later_calls: int = 0
    later_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(self.firsts) + self.later_seconds - self.compiling_seconds

    @property
    def compiling_seconds(self) -> float:
        """How much longer the first calls took than others. A single call may be the whole training."""
        if not self.later_calls:
            return sum(self.firsts) if self.xla and len(self.firsts) > 1 else 0.0
        return sum(max(first - self.later_seconds / self.later_calls, 0) for first in self.firsts)


class JobTimer(Participant):
    """Comes after the participants that change calls, so that it times the calls that are really made."""

    ACTIVITY = "timing the job"
    CONSEQUENCE = "The report's account of the job's time is incomplete."

    def __init__(self, input_time: InputTime) -> None:
        self._input_time = input_time
        self._by_function: weakref.WeakKeyDictionary[Any, _CallTimes] = weakref.WeakKeyDictionary()
        self._call_times: list[_CallTimes] = []  # also of functions that have been freed
        self._before_validation: Account | None = None
        self._before_tapes: dict[int, Account | None] = {}

    def on_start(self) -> None:
        self._clock = job_clock.JobClock(policy.current().clock)
        # Up to here the process has only loaded Python and tfspeed, on one core.
        self._clock.seconds[STARTUP] = time.process_time()
        job_clock.running[:] = [self._clock]

    def patches(self, library: Library) -> Iterator[Patch]:
        module = sys.modules[library]
        if library == "keras" and module.backend.backend() != "tensorflow":
            return
        for owner, name, part in timed_functions.of(library):
            yield owner, name, functools.partial(self._charged, Account(part))
        if library == "keras":
            yield module.callbacks.CallbackList, "__init__", self._list_callbacks
            yield module.callbacks.CallbackList, "on_test_begin", self._begin_validation
            yield module.callbacks.CallbackList, "on_test_end", self._end_validation
        else:
            yield module.GradientTape, "__enter__", self._enter_tape
            yield module.GradientTape, "__exit__", self._exit_tape

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        clock, thread = self._clock, self._clock.thread
        if clock.account in (STARTUP, OTHER):  # A script may train in a thread of its own.
            clock.thread = threading.get_ident()
        clock.end_startup()
        try:
            return self._charged(VALIDATION if call.method == "evaluate" else STEP, proceed, call)
        finally:
            if clock.thread == threading.get_ident():
                clock.thread = thread

    def around_compiled_call(self, call: CompiledCall, proceed: Callable[[CompiledCall], Any]) -> Any:
        clock = self._clock
        earlier = clock.enter(STEP)
        account = clock.account
        if threading.get_ident() != clock.thread or account not in (STEP, VALIDATION):
            return proceed(call)
        clock.leave(account)
        before = clock.seconds[account]
        try:
            return proceed(call)
        finally:
            clock.leave(account if earlier is None else earlier)
            self._note_call(call, account, clock.seconds[account] - before)

    def before_read(self, read: DatasetRead) -> DatasetRead:
        self._clock.end_startup()
        return read

    def around_gradient(self, sources: Any, proceed: Callable[[Any], Any]) -> Any:
        self._clock.end_startup()
        return self._charged(STEP, proceed, sources)

    def around_update(self, optimizer: Any, proceed: Callable[[Any], Any]) -> Any:
        return self._charged(STEP, proceed, optimizer)

    def contribute(self, report: Report) -> Report:
        clock = self._clock
        clock.leave(OTHER)
        job_clock.running.clear()
        for times in self._call_times:
            clock.move(times.compiling_seconds, times.account, COMPILE)
        alone = self._input_time.seconds_now
        reading = sum(t.seconds for t in self._call_times if t.reads_input and t.account is STEP)
        wait: Wait = "measured" if not reading else "estimated" if alone else "unknown"
        if alone > _SHARE_THAT_SETS_THE_PACE * reading:
            clock.move(min(alone, reading), STEP, INPUT)
        by_part: dict[str, float] = collections.defaultdict(float)
        for account, seconds in clock.seconds.items():
            by_part[account.part] += max(seconds, 0)
        spent = JobTime(**by_part)
        # As written, the steps cannot have been taken faster than their input alone.
        was_changed = self._input_time.seconds_as_written > alone
        waited = max(self._input_time.seconds_as_written - spent.input - spent.step, 0) * was_changed
        summary = TimeSummary(
            spent,
            {account.name: s for account, s in clock.seconds.items() if account.part == "callbacks"},
            clock.seconds[SEARCH],
            spent.total - clock.seconds[SEARCH] + max(waited, _seconds_saved_in_steps(report)),
            wait,
        )
        bottleneck = None if wait == "unknown" else replace(spent, input=spent.input + waited).bottleneck()
        return replace(report, parts=(summary, spent, *report.parts), bottleneck=bottleneck)

    def _charged(self, account: Account, work: Original, /, *args: Any, **kwargs: Any) -> Any:
        earlier = self._clock.enter(account)
        try:
            return work(*args, **kwargs)
        finally:
            self._clock.leave(earlier)

    def _note_call(self, call: CompiledCall, account: Account, seconds: float) -> None:
        function, tf = call.function, sys.modules["tensorflow"]
        if (times := self._by_function.get(function)) is None:
            times = self._by_function[function] = _CallTimes(
                account, timed_functions.is_compiled_by_xla(function), _reads_input(call)
            )
            self._call_times.append(times)
        traces, times.traces = times.traces, function.experimental_get_tracing_count()
        is_first = traces != times.traces
        if times.xla and seconds > _LEAST_XLA_SECONDS:
            parts = tf.nest.flatten((call.args, dict(call.kwargs)))
            shapes = tuple(tuple(part.shape) for part in parts if getattr(part, "ndim", None))
            is_first |= shapes not in times.shapes
            times.shapes.add(shapes)
        if is_first:
            times.firsts.append(seconds)
        else:
            times.later_calls, times.later_seconds = times.later_calls + 1, times.later_seconds + seconds

    def _list_callbacks(self, original: Original, listed: Any, /, *args: Any, **kwargs: Any) -> None:
        original(listed, *args, **kwargs)
        if any(map(_is_the_scripts, listed.callbacks)):
            listed.callbacks = _TimedCallbacks(listed.callbacks)

    def _begin_validation(self, original: Original, /, *args: Any, **kwargs: Any) -> None:
        if (earlier := self._clock.enter(VALIDATION)) is not None:
            self._before_validation = earlier
        original(*args, **kwargs)

    def _end_validation(self, original: Original, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if self._clock.account is VALIDATION and threading.get_ident() == self._clock.thread:
            self._clock.leave(self._before_validation)

    def _enter_tape(self, original: Original, tape: Any) -> Any:
        entered = original(tape)
        self._before_tapes[id(tape)] = self._clock.enter(STEP)
        return entered

    def _exit_tape(self, original: Original, tape: Any, /, *error: Any) -> Any:
        self._clock.leave(self._before_tapes.pop(id(tape), None))
        return original(tape, *error)


class _TimedCallbacks(list[Any]):
    """Keras loops over this list to call its callbacks, so each turn of a loop is one callback's time."""

    def __iter__(self) -> Iterator[Any]:
        for callback in super().__iter__():
            if _is_the_scripts(callback):
                with job_clock.charging(Account("callbacks", type(callback).__name__)):
                    yield callback
            else:
                yield callback


def _is_the_scripts(callback: object) -> bool:
    """Return whether it is neither one that Keras adds by itself, nor one by which tfspeed takes steps."""
    return not type(callback).__module__.startswith(
        ("keras.src.callbacks.history", "keras.src.callbacks.progbar_logger", "tfspeed.")
    )


def _reads_input(call: CompiledCall) -> bool:
    """Return whether the function is given a dataset or an iterator. tfspeed's own loops time their waits."""
    data = sys.modules["tensorflow"].data
    is_own = str(getattr(call.function.python_function, "__module__", "")).startswith("tfspeed.")
    return not is_own and any(isinstance(value, data.Dataset | data.Iterator) for value in call.args)


def _seconds_saved_in_steps(report: Report) -> float:
    waterfalls = (part.waterfall for part in report.parts if isinstance(part, Training) and part.waterfall)
    return next((stages[0].seconds - stages[-1].seconds for stages in waterfalls), 0.0)

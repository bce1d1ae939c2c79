"""Put a clock on each part of a script's run, and judge the job by where its wall time went."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.experiment import job_clock, policy
from tfspeed.experiment.job_clock import (
    COMPILE,
    INPUT,
    OTHER,
    SEARCH,
    STARTUP,
    STEP,
    VALIDATION,
    Account,
    Seconds,
)
from tfspeed.internals import timed_functions
from tfspeed.internals.patches import Original
from tfspeed.report.entries import Finding
from tfspeed.report.parts.job_time import JobTime, TimeSummary, Wait
from tfspeed.report.parts.training import Training
from tfspeed.report.record import Report
from tfspeed.session.clock.callbacks import CallbackTimer
from tfspeed.session.clock.jax_device import JaxTimer
from tfspeed.session.clock.own_loops import LoopTimer
from tfspeed.session.clock.tf_functions import FunctionTimer
from tfspeed.session.input_time import InputTime
from tfspeed.session.participant import DatasetRead, Library, Participant, Patch

# A step that reads its own batches is taken to wait for them if the input alone takes this share of its time.
_SHARE_THAT_SETS_THE_PACE = 0.7
_USUAL_COMPILINGS = 3
# Building a model reads its first batch, so it ranks below the input.
_ACCOUNTS = {"input": INPUT, "compile": COMPILE, "building": Account("compile", STEP.rank, "building")}


@dataclass(frozen=True)
class ClockReading:
    """The accounts at one moment. Only later calls can show how much of the first ones was compiling."""

    seconds: Seconds
    first_calls: int


class JobTimer(Participant):
    """Comes after the participants that change calls, so that it times the calls that are really made."""

    ACTIVITY = "timing the job"
    CONSEQUENCE = "The report's account of the job's time is incomplete."

    def __init__(self, input_time: InputTime, counts_process_start: bool = True) -> None:
        self._input_time, self._counts_process_start = input_time, counts_process_start
        self._before_tapes: dict[int, Account | None] = {}
        self._at_stop: ClockReading | None = None
        self.clock = clock = job_clock.JobClock(policy.current().clock)
        self._as_step, self._callbacks = clock.charger(STEP), CallbackTimer(clock)
        self._as_input, self._jax = clock.charger(INPUT), JaxTimer(clock)
        self._functions = FunctionTimer(clock, lambda reads_input: self._loops.took_step(reads_input))
        self._loops: LoopTimer = LoopTimer(clock, self._functions.first_calls)

    def on_start(self) -> None:
        clock = self.clock
        clock.thread, clock.since = threading.get_ident(), clock.now()
        # Up to here the process has only loaded Python and tfspeed, on one core.
        clock.seconds[STARTUP] = time.process_time() * self._counts_process_start
        job_clock.running[:], self._at_stop = [clock], None

    def on_stop(self) -> None:
        self._jax.stop()
        self._at_stop = self.read()
        self._callbacks.stop()
        if self.clock in job_clock.running:
            job_clock.running.remove(self.clock)

    def patches(self, library: Library) -> Iterator[Patch]:
        module = sys.modules[library]
        for owner, name, part in timed_functions.of(library):
            yield owner, name, self._batches if part == "batches" else self.clock.charger(_ACCOUNTS[part])
        if library in ("keras", "tf_keras"):
            yield from self._callbacks.patches(module.callbacks.CallbackList)
        if library == "tf_keras":
            yield *timed_functions.reader(), self._functions.waits.get_next
        elif library == "jax":
            yield from self._jax.patches()
        elif library == "tensorflow":
            yield *timed_functions.tracer(), self._functions.trace
            yield type(module.function(len)), "__call__", self._functions.call
            yield module.GradientTape, "__enter__", self._enter_tape
            yield module.GradientTape, "__exit__", self._exit_tape

    def on_import(self, library: Library) -> None:
        if library == "jax":
            self._jax.start()

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        clock, thread = self.clock, self.clock.thread
        if clock.account in (STARTUP, OTHER):  # A script may train in a thread of its own.
            clock.thread = threading.get_ident()
        clock.end_startup()
        firsts = len(self._functions.first_calls)
        try:
            return clock.charger(VALIDATION if call.method == "evaluate" else STEP)(proceed, call)
        finally:
            for first in self._functions.first_calls[firsts:]:
                first.times.place = first.times.place or call.place
            if clock.thread == threading.get_ident():
                clock.thread = thread

    def before_read(self, read: DatasetRead) -> DatasetRead:
        if not read.by_iterator:  # What an iterator is for shows as it is read.
            self.clock.end_startup()
        return read

    def on_next(self, iterator: Any) -> bool:
        self._loops.took_element(iterator)
        return not self._loops.feeds_steps

    def on_other_gradient(self, library: Library) -> None:
        self.clock.end_startup()

    def on_other_step(self, iterator: Any) -> None:
        self._loops.took_turn(iterator)

    def around_gradient(self, sources: Any, proceed: Callable[[Any], Any]) -> Any:
        clock, tf = self.clock, sys.modules["tensorflow"]
        clock.end_startup()
        if any(hasattr(source, "assign") for source in tf.nest.flatten(sources)[:1]):
            if tf.inside_function():
                self._functions.traced_a_gradient = True
            elif clock.account is OTHER and clock.thread == threading.get_ident():
                self._loops.took_step()
        return self._as_step(proceed, sources)

    def around_update(self, optimizer: Any, proceed: Callable[[Any], Any]) -> Any:
        return self._as_step(proceed, optimizer)

    def read(self) -> ClockReading:
        """Return the accounts as they stand, or as they stood when the session ended."""
        if self._at_stop is not None:
            return self._at_stop
        self._loops.end_finished_run()
        seconds = self.clock.read().moved(self._loops.loading_seconds, OTHER, INPUT)
        return ClockReading(seconds, len(self._functions.first_calls))

    def end_loop(self) -> None:
        """Take the loop that is under way to have ended, since the job is being stopped."""
        self._loops.forget_iterator()

    def settled(self, reading: ClockReading) -> Seconds:
        """Return the accounts of a reading, with the compiling taken out of the first calls."""
        seconds = Seconds(reading.seconds)
        for call in self._functions.first_calls[: reading.first_calls]:
            seconds[call.account] -= call.compiling_seconds
            seconds[COMPILE] += call.compiling_seconds
        return seconds

    @property
    def reading_seconds(self) -> float:
        """The time of the steps that read their batches inside a graph, where no wait can be seen."""
        firsts = (c for c in self._functions.first_calls if c.times.reads_input and c.account is STEP)
        return self._functions.reading_seconds + sum(call.seconds - call.compiling_seconds for call in firsts)

    @property
    def recompiles(self) -> bool:
        """Whether a function was compiled more often than its new variables and a short batch explain."""
        return any(call.times.first_calls > _USUAL_COMPILINGS for call in self._functions.first_calls)

    @property
    def wait(self) -> Wait:
        if self.reading_seconds:
            return "unknown"
        return "between-steps" if self._loops.loading_seconds else "measured"

    def contribute(self, report: Report) -> Report:
        seconds, wait = self.settled(self.read()), self.wait
        alone, reading = self._input_time.seconds_now, self.reading_seconds
        if reading and alone:
            wait = "estimated"
            if alone > _SHARE_THAT_SETS_THE_PACE * reading:
                seconds = seconds.moved(min(alone, reading), STEP, INPUT)
        spent, search = JobTime(**seconds.by_part()), seconds[SEARCH]
        saved = self.clock.saved or _seconds_saved_in_steps(report)
        # As written, the steps cannot have been taken faster than their input alone.
        was_changed = self._input_time.seconds_as_written > alone
        waited = max(self._input_time.seconds_as_written - spent.input - spent.step - saved, 0) * was_changed
        now = replace(spent, other=spent.other - search)
        as_written = replace(now, input=now.input + waited, step=now.step + saved)
        limits = [job.bottleneck(sees_the_wait=wait != "unknown") for job in (now, as_written)]
        summary = TimeSummary(spent, seconds.by_name("callbacks"), search, as_written.total, wait, limits[0])
        if any(record.planned and record.after != record.before for record in report.pipelines):
            summary = replace(summary, times_input=False)
        findings = self._with_costs(report.findings, spent)
        return replace(report, parts=(summary, spent, *report.parts), bottleneck=limits[1], findings=findings)

    def _with_costs(self, findings: Sequence[Finding], spent: JobTime) -> tuple[Finding, ...]:
        if not (self.recompiles or any(each.kind == "slow" for each in findings)):
            return tuple(findings)
        from tfspeed.diagnosis.findings import costs

        # A function that is traced again is compiled again too.
        is_explained = any(each.code == "retracing" for each in findings)
        calls = () if is_explained else self._functions.first_calls
        timed = (costs.with_time(each, spent) for each in findings)
        return (*timed, *costs.recompiling(calls, _USUAL_COMPILINGS, spent.total))

    def _batches(self, original: Original, reader: Any) -> Iterator[Any]:
        batches, end = iter(original(reader)), object()
        while (batch := self._as_input(next, batches, end)) is not end:
            yield batch

    def _enter_tape(self, original: Original, tape: Any) -> Any:
        entered = original(tape)
        self._before_tapes[id(tape)] = self.clock.enter(STEP)
        return entered

    def _exit_tape(self, original: Original, tape: Any, /, *error: Any) -> Any:
        self.clock.leave(self._before_tapes.pop(id(tape), None))
        return original(tape, *error)


def _seconds_saved_in_steps(report: Report) -> float:
    """Return what the training's waterfall puts down to anything but the input, which is counted here."""
    stages = next((part.waterfall for part in report.parts if isinstance(part, Training)), ())
    pairs = itertools.pairwise(stages)
    return max(sum(before.seconds - after.seconds for before, after in pairs if after.name != "input"), 0)

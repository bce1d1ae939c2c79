"""Decide, each time that a script is about to read a dataset, whether a search could repay its time."""

import collections
import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from tfspeed.adapters.calls import ModelCall, Participant, Proceed, epochs_of, is_dataset
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.failures import raises_failures
from tfspeed.internals import callers
from tfspeed.internals.data import forks
from tfspeed.messages import say
from tfspeed.report.record import Decision, PipelineRecord, Report
from tfspeed.session import loops
from tfspeed.session.chain import as_ours
from tfspeed.session.input_time import InputTime
from tfspeed.session.observer import Observer
from tfspeed.session.py_datasets import PyDatasets, is_py_dataset
from tfspeed.settings import Settings

if TYPE_CHECKING:
    from tfspeed.autotune.search import Outcome

# Reading this few elements is a peek, however it is written.
_PEEK_ELEMENTS = 8
# The share of a script's time that may go on looking at datasets that turn out too small.
_SHARE_FOR_LOOKING = 0.02
HISTORY = "_tfspeed_history"


@dataclass(frozen=True)
class Use:
    name: str
    passes: int
    steps: int | None = None  # in each pass, where the reader counts them
    may_stop: bool = False
    distributed: bool = False
    recurs: bool = True  # whether the loops around the call read this same dataset again
    holder: callers.Holder | None = None

    def shared(self, distributed: bool) -> "Use":
        return replace(self, distributed=distributed)


def _read_as_written(reason: str) -> Decision:
    return Decision("all", "declined", "read-as-written", reason)


def _uses_of(call: ModelCall) -> dict[str, Use]:
    """By the name of the argument that holds the data."""
    given = call.arguments
    if call.method != "fit":
        return {"x": Use(call.method, 1, given.get("steps"))}
    epochs = epochs_of(given)
    every = given.get("validation_freq", 1)
    passes = len(every) if isinstance(every, list) else epochs // every
    return {
        "x": Use("fit", epochs, given.get("steps_per_epoch")),
        "validation_data": Use("validation", passes, given.get("validation_steps")),
    }


@dataclass
class _History:
    """Of one dataset, read in one way. It is kept on the dataset, so that both are freed together."""

    passes: collections.Counter[str] = field(default_factory=collections.Counter)  # by the name of the use
    searched_for: float = 0  # passes
    outcome: "Outcome | None" = None


@dataclass(eq=False)
class InputOptimizer(Participant):
    settings: Settings
    quiet: bool
    lists_stages: bool = False  # with their shares of the work, which takes seconds
    observer: Observer = field(init=False)
    records: list[PipelineRecord] = field(default_factory=list)
    fit_seconds: float = 0.0
    broken: bool = False
    py_datasets: PyDatasets = field(default_factory=PyDatasets)
    _input_time: InputTime = field(default_factory=InputTime)
    _start: float = field(default_factory=time.perf_counter)
    _first_read: float | None = None
    _looking_seconds: float = 0.0
    _largest_dismissed: float = 0.0
    _sites: set[object] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Our failure is not the script's: it goes on as written, after one warning."""
        try:
            yield
        except Exception as error:
            if raises_failures():
                raise
            if not self.broken:
                say(f"failed, and leaves the script as written from here on: {error!r}")
            self.broken = True

    def around(self, call: ModelCall, proceed: Proceed) -> Any:
        replicas = getattr(getattr(call.model, "distribute_strategy", None), "num_replicas_in_sync", 1)
        for argument, use in _uses_of(call).items():
            given = call.arguments.get(argument)
            if call.caller is not None and (is_dataset(given) or is_py_dataset(given)):
                fast = self.faster(given, use.shared(replicas > 1), call.caller)
                call = call.with_arguments(**{argument: fast})
        closers, start = self.py_datasets.take_closers(), time.perf_counter()
        try:
            return proceed(call)
        finally:
            for close in closers:
                close()
            if call.method == "fit":
                self.fit_seconds += time.perf_counter() - start

    def for_loop(self, dataset: Any, use: Use, caller: FrameType) -> Any:
        with self.guard():
            self.observer.reads(dataset, use.name, use.steps, caller)
        return self.faster(dataset, use, caller)

    def spare_the_wait(self, dataset: Any, iterator: Any) -> None:
        from tfspeed.internals.data import datasets

        if not self.broken:
            with self.guard():
                datasets.spare_the_wait(dataset, iterator)

    def faster(self, dataset: Any, use: Use, caller: FrameType) -> Any:
        if not self.observer.optimizes:
            return dataset
        # Another thread of the script that is reading meanwhile does not wait for our search.
        if self.broken or forks.is_child() or not self._lock.acquire(blocking=False):
            return dataset
        try:
            with self.guard():
                if is_py_dataset(dataset):
                    return self._with_workers(dataset, use)
                return self._faster(dataset, use, caller)
            return dataset
        finally:
            self._lock.release()

    def _with_workers(self, dataset: Any, use: Use) -> Any:
        reader = AccessPattern(use.name, True, use.passes, distributed=use.distributed)
        fast, record = self.py_datasets.faster(dataset, self.settings, reader, use.steps)
        if record is not None:
            self._note(record, record.elements or 0)
            self._input_time.add(use.name, record)
        return fast

    def _faster(self, dataset: Any, use: Use, caller: FrameType) -> Any:
        from tfspeed.autotune.search import known_length, search
        from tfspeed.optimized.takeover import ON_TAKEOVER, needs_its_order, why_not_search

        if (length := known_length(dataset)) is None:
            return dataset
        may_stop = use.may_stop or use.steps is not None
        settings = self.settings
        if "reorder" in settings.allow and needs_its_order(dataset, use.holder):
            settings = replace(settings, allow=settings.allow - {"reorder"})
        way = (may_stop, use.distributed, settings.allow)
        history = vars(dataset).setdefault(HISTORY, {}).setdefault(way, _History())
        # A call that has been here before with another dataset builds a new one on every turn.
        site = (caller.f_code, caller.f_lasti, use.name)
        recurs = use.recurs and (history.passes.total() > 0 or site not in self._sites)
        self._sites.add(site)
        history.passes[use.name] += use.passes
        # Where no loop is in sight, a dataset is expected to be read as often again as it has been in this
        # way. That `fit` has validated on it many times says nothing of a last `evaluate`.
        passes = max(use.passes * (loops.repetitions(caller) if recurs else 1), history.passes[use.name])
        elements = passes * min(length, use.steps or math.inf)

        settled = history.outcome is not None and (
            history.outcome.complete or passes <= 2 * history.searched_for
        )
        if not settled and elements > _PEEK_ELEMENTS and not self._has_looked_enough(elements):
            if (reason := why_not_search(dataset, use.holder, use.distributed)) is not None:
                self._note(PipelineRecord(use.name, "", "", (_read_as_written(reason),)), elements)
                return dataset
            steps = None if use.steps is None else passes * use.steps
            reader = AccessPattern(use.name, True, passes, steps, may_stop, use.distributed)
            history.outcome, history.searched_for = search(dataset, settings, reader, self.quiet), passes
            self._note(record := self._record(history.outcome), elements)
            if history.outcome.dataset is not dataset:
                vars(history.outcome.dataset)[ON_TAKEOVER] = functools.partial(self._taken_over, record)
        if history.outcome is None:
            return dataset
        self._input_time.add(use.name, history.outcome.record, use.passes / history.searched_for)
        return history.outcome.dataset

    def _record(self, outcome: "Outcome") -> PipelineRecord:
        if not self.lists_stages or [d.code for d in outcome.record.decisions] == ["short-job"]:
            return outcome.record
        from tfspeed.diagnosis import rewrites

        with sys.modules["tensorflow"].init_scope():
            return cast(PipelineRecord, as_ours(rewrites.with_measured_stages, outcome))

    def _taken_over(self, record: PipelineRecord, reason: str) -> None:
        decision = _read_as_written(reason)
        for row, old in enumerate(self.records):
            if (old.use, old.before) == (record.use, record.before) and decision not in old.decisions:
                self.records[row] = replace(old, decisions=(*old.decisions, decision))

    def _has_looked_enough(self, elements: float) -> bool:
        allowed = 1 + _SHARE_FOR_LOOKING * (time.perf_counter() - self._start)
        return self._looking_seconds > allowed and elements <= 4 * self._largest_dismissed

    def _note(self, record: PipelineRecord, elements: float) -> None:
        self._first_read = self._first_read or time.perf_counter()
        if record.after == record.before:
            self._looking_seconds += record.search_seconds
            self._largest_dismissed = max(self._largest_dismissed, elements)
        same = (
            i for i, old in enumerate(self.records) if (old.use, old.before) == (record.use, record.before)
        )
        if (row := next(same, None)) is None:
            self.records.append(record)
        else:
            spent = self.records[row].search_seconds + record.search_seconds
            self.records[row] = replace(record, search_seconds=spent)

    def contribute(self, report: Report) -> Report:
        if not self.observer.optimizes:
            return report
        took = self.fit_seconds or time.perf_counter() - (self._first_read or self._start)
        bottleneck = report.bottleneck or self._input_time.bottleneck(took, in_fit=self.fit_seconds > 0)
        return replace(report, pipelines=tuple(self.records), bottleneck=bottleneck)

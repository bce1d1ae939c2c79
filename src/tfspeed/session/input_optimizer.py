"""Give each of a script's readers a compiled dataset, where a search could repay its time."""

import collections
import contextlib
import functools
import math
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tfspeed.adapters.calls import ModelCall, Proceed, epochs_of, is_dataset
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.experiment import decisions, policy
from tfspeed.experiment.job_clock import SEARCH, charging
from tfspeed.internals.data import forks
from tfspeed.internals.data.side_tables import SideTable
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision, PipelineRecord
from tfspeed.report.record import Report
from tfspeed.session.input_time import InputTime
from tfspeed.session.participant import DatasetRead, Participant
from tfspeed.settings import Settings

if TYPE_CHECKING:
    from tfspeed.autotune.search import Outcome

# Reading this few elements is a peek, however it is written.
_PEEK_ELEMENTS = 8
# The share of a script's time that may go on looking at datasets that turn out too small.
_SHARE_FOR_LOOKING = 0.02


@dataclass
class _History:
    """How often one dataset has been read in one way, and what the last search of it found."""

    epochs: collections.Counter[str] = field(default_factory=collections.Counter)  # by use
    searched_for: float = 0  # epochs
    outcome: "Outcome | None" = None


@dataclass(eq=False)
class InputOptimizer(Participant):
    """Swaps a dataset for its compiled version, and a PyDataset for one with workers, as it is read."""

    ACTIVITY = "optimizing a pipeline"
    CONSEQUENCE = "From here on, the script reads its datasets as written."

    settings: Settings
    quiet: bool
    lists_stages: bool = False  # with their shares of the work, which takes seconds
    records: list[PipelineRecord] = field(default_factory=list)
    _histories: SideTable[dict[object, _History]] = field(default_factory=SideTable)
    # The PyDatasets that were left as written, by id and way of reading. A callback may evaluate one often.
    _left: weakref.WeakValueDictionary[object, Any] = field(default_factory=weakref.WeakValueDictionary)
    _why_left: dict[object, PipelineRecord] = field(default_factory=dict)
    input_time: InputTime = field(default_factory=InputTime)
    _start: float = field(default_factory=time.perf_counter)
    _looking_seconds: float = 0.0  # in searches that changed nothing
    _largest_dismissed: float = 0.0  # the most elements that were at stake in one of those
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        with contextlib.ExitStack() as workers:
            for name, read in _reads_of(call).items():
                if _is_py_dataset(read.dataset):
                    call = call.with_arguments(**{name: self._with_workers(read, workers)})
                elif is_dataset(read.dataset) and (found := self._outcome(read)) is not None:
                    if name == "x":
                        call = call.with_input(found.dataset, found.after)
                    else:
                        call = call.with_arguments(**{name: found.dataset})
            return proceed(call)

    def before_read(self, read: DatasetRead) -> DatasetRead:
        return read if (found := self._outcome(read)) is None else replace(read, dataset=found.dataset)

    def contribute(self, report: Report) -> Report:
        return replace(report, pipelines=tuple(self.records))

    @contextlib.contextmanager
    def _turn_to_search(self) -> Iterator[bool]:
        """Yield whether this thread may search. None waits for the search of another."""
        has_turn = not forks.is_child() and self._lock.acquire(blocking=False)
        try:
            with charging(SEARCH):
                yield has_turn
        finally:
            if has_turn:
                self._lock.release()

    def _with_workers(self, read: DatasetRead, workers: contextlib.ExitStack) -> Any:
        """Return the PyDataset for Keras to read. Its workers, if it gets any, stop when `workers` closes."""
        from tfspeed.autotune.loaders.py_dataset import with_workers
        from tfspeed.runtime.loaders.workers import WithWorkers

        access = AccessPattern(read.use, True, read.epochs, distributed=read.distributed)
        with self._turn_to_search() as has_turn:
            if not has_turn or isinstance(read.dataset, WithWorkers):
                return read.dataset
            if (key := (id(read.dataset), access, read.steps)) in self._left:
                fast, record = read.dataset, self._why_left[key]
            else:
                fast, record = with_workers(read.dataset, self.settings, access, read.steps)
            if fast is read.dataset:
                self._left[key], self._why_left[key] = fast, replace(record, search_seconds=0)
            else:
                workers.callback(fast.close)
        self._add_record(record, record.elements or 0)
        self.input_time.add(read.use, record)
        return fast

    def _outcome(self, read: DatasetRead) -> "Outcome | None":
        """Return what has been found for this dataset, after a search if one is now worth its time."""
        from tfspeed.autotune.search import known_length
        from tfspeed.optimized.takeover import needs_its_order, why_not_search

        with self._turn_to_search() as has_turn:
            if not has_turn or (length := known_length(read.dataset)) is None:
                return None
            read, settings = replace(read, may_stop=read.may_stop or read.steps is not None), self.settings
            if "reorder" in settings.allow and needs_its_order(read.dataset, read.holder):
                settings = replace(settings, allow=settings.allow - {"reorder"})
            histories = self._histories.get(read.dataset) or self._histories.set(read.dataset, {})
            history = histories.setdefault((read.may_stop, read.distributed, settings.allow), _History())
            epochs = self._expected_epochs(read, history)
            elements = epochs * min(length, read.steps or math.inf)
            if self._should_search(history, epochs, elements):
                if (reason := why_not_search(read.dataset, read.holder, read.distributed)) is not None:
                    self._add_record(PipelineRecord(read.use, "", "", (_read_as_written(reason),)), elements)
                    return None
                history.outcome, history.searched_for = self._search(read, settings, epochs, elements), epochs
            if history.outcome is not None:
                self.input_time.add(read.use, history.outcome.record, read.epochs / history.searched_for)
            return history.outcome

    def _expected_epochs(self, read: DatasetRead, history: _History) -> int:
        history.epochs[read.use] += read.epochs
        # A dataset is expected to be read as often again as it has been for this use.
        # That `fit` has validated on it many times says nothing of a last `evaluate`.
        return history.epochs[read.use]

    def _should_search(self, history: _History, epochs: int, elements: float) -> bool:
        if history.outcome is not None and (history.outcome.complete or epochs <= 2 * history.searched_for):
            return False
        allowed = 1 + _SHARE_FOR_LOOKING * (time.perf_counter() - self._start)
        looked_enough = self._looking_seconds > allowed and elements <= 4 * self._largest_dismissed
        return elements > _PEEK_ELEMENTS and not (looked_enough and policy.current().weighs_cost)

    def _search(self, read: DatasetRead, settings: Settings, epochs: int, elements: float) -> "Outcome":
        from tfspeed.autotune.search import search
        from tfspeed.optimized.dataset import CompiledDataset

        steps = None if read.steps is None else epochs * read.steps
        access = AccessPattern(read.use, True, epochs, steps, read.may_stop, read.distributed)
        outcome = search(read.dataset, settings, access, self.quiet)
        record = outcome.record
        if self.lists_stages and [decision.code for decision in record.decisions] != ["short-job"]:
            from tfspeed.diagnosis import rewrites

            with sys.modules["tensorflow"].init_scope():
                record = rewrites.with_measured_stages(outcome)
        self._add_record(record, elements)
        if outcome.dataset is not read.dataset and isinstance(outcome.dataset, CompiledDataset):
            outcome.dataset.on_takeover = functools.partial(self._note_takeover, record)
        return outcome

    def _note_takeover(self, record: PipelineRecord, reason: str) -> None:
        row, decision = self._row_of(record), _read_as_written(reason)
        if row is not None and decision not in (old := self.records[row]).decisions:
            self.records[row] = replace(old, decisions=(*old.decisions, decision))

    def _add_record(self, record: PipelineRecord, elements: float) -> None:
        if record.after == record.before:
            self._looking_seconds += record.search_seconds
            self._largest_dismissed = max(self._largest_dismissed, elements)
        if (row := self._row_of(record)) is None:
            self.records.append(record)
        else:
            spent = self.records[row].search_seconds + record.search_seconds
            self.records[row] = replace(record, search_seconds=spent)

    def _row_of(self, record: PipelineRecord) -> int | None:
        """Pipelines of the same form and use, such as those of several folds, share a row of the report."""
        key = record.use, record.before
        return next((row for row, old in enumerate(self.records) if (old.use, old.before) == key), None)


def _reads_of(call: ModelCall) -> dict[str, DatasetRead]:
    """Return how the call reads its data, by the name of the argument that holds the data."""
    given, caller = call.arguments, call.caller
    if caller is None:
        return {}
    replicas = getattr(getattr(call.model, "distribute_strategy", None), "num_replicas_in_sync", 1)
    read = DatasetRead(
        given.get("x"), caller, call.method, steps=given.get("steps"), distributed=replicas > 1
    )
    if call.method != "fit":
        return {"x": read}
    epochs, every = epochs_of(given), given.get("validation_freq", 1)
    validations = len(every) if isinstance(every, list) else epochs // every
    held_out = replace(read, dataset=given.get("validation_data"), use="validation", epochs=validations)
    return {
        "x": replace(read, epochs=epochs, steps=given.get("steps_per_epoch")),
        "validation_data": replace(held_out, steps=given.get("validation_steps")),
    }


def _is_py_dataset(value: object) -> bool:
    return "keras" in sys.modules and sys.modules["keras"].utils.PyDataset in type(value).__mro__


def _read_as_written(reason: str) -> Decision:
    return decisions.declined("all", Refusal("read-as-written", reason))

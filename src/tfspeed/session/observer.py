"""Collect findings while a script runs. The observer only looks: every call goes on as it was made."""

import collections
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any

from tfspeed.adapters.calls import ModelCall, Proceed, is_dataset
from tfspeed.diagnosis import origins
from tfspeed.experiment.job_clock import SEARCH, charging
from tfspeed.failures import Guard
from tfspeed.internals.data.side_tables import SideTable, can_be_a_key
from tfspeed.place import Place
from tfspeed.report import terminal
from tfspeed.report.entries import Finding
from tfspeed.report.record import Report
from tfspeed.session import loops
from tfspeed.session.participant import CompiledCall, DatasetRead, Participant

if TYPE_CHECKING:
    from tfspeed.diagnosis.findings.calls import CallStatistics
    from tfspeed.diagnosis.findings.rules import Examiner


@dataclass(eq=False)
class UserLoop:
    """One reading of a dataset by the script's own code."""

    dataset: Any = field(repr=False)
    place: Place
    epochs: int
    steps: int | None = None
    by_iterator: bool = False
    examined: bool = False


class Observer(Participant):
    """Follows which dataset feeds a training, and runs the rules of the findings on what it sees."""

    ACTIVITY = "watching the script for mistakes"
    CONSEQUENCE = "Findings from here on are missing from the report."

    def __init__(self, warns_at_once: bool) -> None:
        """With `warns_at_once`, a finding that spoils the training is shown before its hours are spent."""
        self._warns_at_once = warns_at_once
        self._findings: dict[object, Finding] = {}
        self._rules_guard = Guard("looking for mistakes", "Some findings may be missing from the report.")
        self._looks: collections.Counter[object] = collections.Counter()
        self._loops: SideTable[UserLoop] = SideTable()  # by iterator
        self._training_functions: weakref.WeakSet[Any] = weakref.WeakSet()  # those that take gradients
        self._last_read: Callable[[], Any] = lambda: None  # a weak reference to an iterator
        self._traced: UserLoop | None = None  # in the function that is being traced
        self._starting: UserLoop | None = None
        self._distributed: UserLoop | None = None
        self._gradients = 0
        self._in_keras = 0

    @cached_property
    def _examiner(self) -> "Examiner":
        from tfspeed.diagnosis.findings.rules import Examiner

        return Examiner()

    @cached_property
    def _call_statistics(self) -> "CallStatistics":
        from tfspeed.diagnosis.findings.calls import CallStatistics

        return CallStatistics()

    @property
    def _feeding(self) -> UserLoop | None:
        """The loop that gave the latest element, unless it has ended."""
        return self._traced or self._loops.get(self._last_read())

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        self._examine(call)
        self._last_read, self._in_keras, start = lambda: None, self._in_keras + 1, time.perf_counter()
        try:
            result = proceed(call)
        finally:
            self._in_keras -= 1
        if call.method == "predict" and not self._in_keras:
            self._look(lambda: self._call_statistics.predicted(call, time.perf_counter() - start))
        return result

    def on_dataset(self, dataset: Any) -> None:
        origins.remember(dataset)

    def before_read(self, read: DatasetRead) -> DatasetRead:
        from tfspeed.internals.data import datasets

        loop = UserLoop(read.dataset, place_of(read.caller), loops.repetitions(read.caller), read.steps)
        if read.distributed:
            self._distributed = self._distributed or replace(loop, epochs=2)
        elif sys.modules["tensorflow"].inside_function():
            self._traced = loop
        self._starting = loop
        if datasets.is_eager(read.dataset) and self._is_new("read", loop.place):
            self._examine_dataset(read.dataset, loop.place, trains=False)
        return read

    def after_read(self, result: Any) -> None:
        loop, self._starting, self._traced = self._starting, None, None
        if loop is not None and isinstance(result, Iterator) and can_be_a_key(result):
            self._loops.set(result, loop).by_iterator = True

    def on_next(self, iterator: Any) -> None:
        if iterator is not self._last_read() and self._loops.get(iterator) is not None:
            self._last_read = weakref.ref(iterator)

    def around_gradient(self, sources: Any, proceed: Callable[[Any], Any]) -> Any:
        from tfspeed.diagnosis.findings.calls import are_weights

        if not self._in_keras and are_weights(sources):
            self._gradients += 1
            self._look(self._call_statistics.took_gradient)
            self._note_training()
        return proceed(sources)

    def around_compiled_call(self, call: CompiledCall, proceed: Callable[[CompiledCall], Any]) -> Any:
        if self._in_keras:
            return proceed(call)
        function, gradients, start = call.function, self._gradients, time.perf_counter()
        traces = function.experimental_get_tracing_count()
        result = proceed(call)
        if function.experimental_get_tracing_count() != traces:
            self._look(lambda: self._call_statistics.traced(function, time.perf_counter() - start))
            if self._gradients != gradients:
                self._training_functions.add(function)
        elif function in self._training_functions:
            self._note_training()
        return result

    def contribute(self, report: Report) -> Report:
        return replace(report, findings=(*self._findings.values(), *report.findings))

    def _note_training(self, loop: UserLoop | None = None) -> None:
        """A step is being taken, so whatever gave the latest element is training data."""
        from tfspeed.internals.data import datasets

        loop = loop or self._feeding or self._distributed
        if loop is None or loop.examined:
            return
        loop.examined = True
        dataset = datasets.nearest_eager(loop.dataset)
        if dataset is not None and self._is_new("train", loop.place):
            recurs = loop.epochs > 1 or self._looks["train", loop.place] > 1
            self._examine_dataset(dataset, loop.place, True, recurs)

    def _examine(self, call: ModelCall) -> None:
        given = call.arguments
        if call.method == "fit" and self._is_new("fit", call.place):
            again = self._looks["fit", call.place] > 1 or loops.repetitions(call.caller) > 1
            self._look(lambda: self._examiner.training(call.model, given, call.place, again))
        elif is_dataset(given.get("x")) and call.method != "fit" and self._is_new("read", call.place):
            self._examine_dataset(given["x"], call.place, trains=False)

    def _examine_dataset(self, dataset: Any, place: Place | None, trains: bool, recurs: bool = True) -> None:
        with sys.modules["tensorflow"].init_scope():
            self._look(lambda: self._examiner.dataset(dataset, place, trains, recurs))

    def _is_new(self, *key: object) -> bool:
        """Each place is looked at twice: the second time shows that it is in a loop."""
        self._looks[key] += 1
        return self._looks[key] <= 2

    def _look(self, rules: Callable[[], Iterable[Finding]]) -> None:
        with self._rules_guard, charging(SEARCH):
            for finding in rules():
                key = (finding.code, finding.file, finding.line)
                if key not in self._findings and finding.kind == "wrong" and self._warns_at_once:
                    terminal.show(Report(findings=(finding,)))
                self._findings[key] = finding


def place_of(frame: FrameType) -> Place:
    """Return the user's innermost line, also in code that AutoGraph has generated; or else the frame's."""
    from tfspeed.compiler.ir.places import place_in_stack
    from tfspeed.internals.graph import graphs

    return place_in_stack(graphs.current_stack()) or Place(frame.f_code.co_filename, frame.f_lineno)

"""Collect findings while a script runs. It only looks: every call goes on as it was made."""

import collections
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any

from tfspeed.adapters.calls import ModelCall, Participant, Proceed, is_dataset
from tfspeed.diagnosis import origins
from tfspeed.place import Place
from tfspeed.report import terminal
from tfspeed.report.record import Finding, Report
from tfspeed.session import loops
from tfspeed.session.chain import Guard, as_ours

if TYPE_CHECKING:
    from tfspeed.diagnosis.findings.calls import Habits
    from tfspeed.diagnosis.findings.rules import Examiner

Original = Callable[..., Any]
# Attributes that we give to the script's iterators and compiled functions.
LOOP, TRAINS = "_tfspeed_loop", "_tfspeed_trains"


@dataclass(eq=False)
class UserLoop:
    """One reading of a dataset by the script's own code."""

    dataset: Any = field(repr=False)
    place: Place
    passes: int
    steps: int | None = None
    by_iterator: bool = False
    examined: bool = False


class Observer(Participant):
    """Its methods that take an `original` stand in for those of TensorFlow that hooks.py names."""

    optimizes = True

    guard: Guard

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.findings: dict[object, Finding] = {}
        self._advanced: Callable[[], Any] = _nothing  # a weak reference to the iterator that was read last
        self._traced: UserLoop | None = None  # in the function that is being traced
        self.gradients = 0
        self._starting: UserLoop | None = None
        self._distributed: UserLoop | None = None
        self._in_keras = 0
        self._looks: collections.Counter[object] = collections.Counter()

    @cached_property
    def _examiner(self) -> "Examiner":
        from tfspeed.diagnosis.findings.rules import Examiner

        return Examiner()

    @cached_property
    def _habits(self) -> "Habits":
        from tfspeed.diagnosis.findings.calls import Habits

        return Habits()

    @property
    def feeding(self) -> UserLoop | None:
        """The loop that gave the latest element, unless it has ended."""
        return self._traced or getattr(self._advanced(), LOOP, None)

    def note(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            key = (finding.code, finding.file, finding.line)
            # What spoils a training should be known before its hours are spent.
            if key not in self.findings and finding.kind == "wrong" and self.optimizes and not self.quiet:
                terminal.show(Report(findings=(finding,)))
            self.findings[key] = finding

    def contribute(self, report: Report) -> Report:
        return replace(report, findings=(*self.findings.values(), *report.findings))

    def around(self, call: ModelCall, proceed: Proceed) -> Any:
        self.examine(call)
        self._advanced, self._in_keras, start = _nothing, self._in_keras + 1, time.perf_counter()
        try:
            result = proceed(call)
        finally:
            self._in_keras -= 1
        if call.method == "predict" and not self._in_keras:
            self.note(self._habits.predicted(call, time.perf_counter() - start))
        return result

    def examine(self, call: ModelCall) -> None:
        given = call.arguments
        if call.method == "fit" and self._is_new("fit", call.place):
            again = self._looks["fit", call.place] > 1 or loops.repetitions(call.caller) > 1
            self.note(self._examiner.training(call.model, given, call.place, again))
        elif is_dataset(given.get("x")) and call.method != "fit" and self._is_new("read", call.place):
            self.note(self._examiner.dataset(given["x"], call.place, trains=False))

    def _is_new(self, *key: object) -> bool:
        """Each place is looked at twice: the second time shows that it comes round."""
        self._looks[key] += 1
        return self._looks[key] <= 2

    def reads(self, dataset: Any, use: str, steps: int | None, caller: FrameType) -> None:
        """The script's own code is about to read the dataset."""
        from tfspeed.internals.data import datasets

        loop = UserLoop(dataset, place_of(caller), loops.repetitions(caller), steps)
        if use == "distribution":
            self._distributed = self._distributed or replace(loop, passes=2)
        elif sys.modules["tensorflow"].inside_function():
            self._traced = loop
        self._starting = loop
        if datasets.is_eager(dataset) and self._is_new("read", loop.place):
            self._look(lambda: self._examiner.dataset(dataset, loop.place, trains=False))

    def started(self, iterator: Any) -> None:
        """What the latest reading has just been given."""
        loop, self._starting, self._traced = self._starting, None, None
        if loop is not None and isinstance(iterator, Iterator):
            vars(iterator)[LOOP], loop.by_iterator = loop, True

    def _look(self, rules: Callable[[], Iterable[Finding]]) -> None:
        with sys.modules["tensorflow"].init_scope():
            self.note(as_ours(lambda: list(rules())))

    def dataset_made(self, original: Original, dataset: Any, *args: Any, **kwargs: Any) -> None:
        origins.remember(dataset)
        original(dataset, *args, **kwargs)

    def next_element(self, original: Original, iterator: Any) -> Any:
        if LOOP in vars(iterator):
            self._advanced = weakref.ref(iterator)
        return original(iterator)

    def gradient(self, original: Original, tape: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._in_keras:
            with self.guard():
                from tfspeed.diagnosis.findings.calls import are_weights

                if are_weights(kwargs.get("sources", args[1:2])):
                    self.gradients += 1
                    self.note(self._habits.took_gradient())
                    self.trained()
        return original(tape, *args, **kwargs)

    def trained(self, loop: UserLoop | None = None) -> None:
        """A step is being taken, so whatever gave the latest element is training data."""
        from tfspeed.internals.data import datasets

        loop = loop or self.feeding or self._distributed
        if loop is None or loop.examined:
            return
        loop.examined = True
        dataset = datasets.existing_behind(loop.dataset)
        if dataset is not None and self._is_new("train", loop.place):
            recurs = loop.passes > 1 or self._looks["train", loop.place] > 1
            self._look(lambda: self._examiner.dataset(dataset, loop.place, True, recurs))

    def call_compiled(self, original: Original, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_keras:
            return original(function, *args, **kwargs)
        traces, gradients, start = (
            function.experimental_get_tracing_count(),
            self.gradients,
            time.perf_counter(),
        )
        result = original(function, *args, **kwargs)
        if function.experimental_get_tracing_count() != traces:
            with self.guard():
                self.note(self._habits.traced(function, time.perf_counter() - start))
                if self.gradients != gradients:
                    vars(function)[TRAINS] = True
        elif TRAINS in vars(function):
            with self.guard():
                self.trained()
        return result


def _nothing() -> None:
    return None


def place_of(frame: FrameType) -> Place:
    from tfspeed.compiler.ir.places import place_in_stack
    from tfspeed.internals.graph import graphs

    return place_in_stack(graphs.current_stack()) or Place(frame.f_code.co_filename, frame.f_lineno)

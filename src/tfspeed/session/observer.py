"""Collect findings while a script runs. The observer only looks: every call goes on as it was made."""

import collections
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any

from tfspeed.adapters.calls import ModelCall, Proceed, is_dataset
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings.draws.tracing import TraceWatcher
from tfspeed.experiment import job_clock
from tfspeed.experiment.job_clock import SEARCH, Seconds, charging
from tfspeed.failures import Guard
from tfspeed.internals.data.side_tables import SideTable, can_be_a_key
from tfspeed.internals.frames import outwards
from tfspeed.place import Place
from tfspeed.report import terminal
from tfspeed.report.entries import Finding
from tfspeed.report.record import Report
from tfspeed.session.participant import PEEK_REQUESTS, CompiledCall, DatasetRead, Library, Participant, Patch

if TYPE_CHECKING:
    from tfspeed.diagnosis.findings.calls import CallStatistics
    from tfspeed.diagnosis.findings.rules import Examiner

_LEAST_SECONDS_OF_A_SLOW_FIT = 1.0


@dataclass(eq=False)
class UserLoop:
    """One reading of a dataset by the script's own code."""

    dataset: Any = field(repr=False)
    place: Place
    site: object = field(
        default=None, repr=False
    )  # the lines of all callers, which tell a helper's uses apart
    by_iterator: bool = False
    requests: int = 0  # for an element, from Python
    is_fresh: bool = False  # whether it has given an element since the last step
    trains: bool = False
    gradients: int = 0  # of its elements, those for which JAX took or traced one in Python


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
        # What those read in their graphs, until a second call shows that the epoch comes again.
        self._read_inside: MutableMapping[Any, tuple[Callable[[], Any], Place]] = weakref.WeakKeyDictionary()
        self._trained_in_graph: UserLoop | None = None
        self._has_trained_on: SideTable[bool] = SideTable()  # by dataset
        self._fed: collections.Counter[object] = collections.Counter()  # steps, by the site of the loop
        self._last_read: Callable[[], Any] = lambda: None  # a weak reference to an iterator
        self._last_loop: Callable[[], UserLoop | None] = lambda: None  # and to its loop
        self._read_in_trace: Callable[[], UserLoop | None] = lambda: None  # by a step that captures it
        self._traced: UserLoop | None = None  # in the function that is being traced
        self._starting: UserLoop | None = None
        self._distributed: UserLoop | None = None
        self._gradients = 0
        self._in_keras = 0
        self._has_predicted = False  # on a dataset, since the last training

    @cached_property
    def _examiner(self) -> "Examiner":
        from tfspeed.diagnosis.findings.rules import Examiner

        return Examiner(self._look)

    @cached_property
    def _call_statistics(self) -> "CallStatistics":
        from tfspeed.diagnosis.findings.calls import CallStatistics

        return CallStatistics()

    @property
    def _feeding(self) -> UserLoop | None:
        """The loop that gave the latest element, unless it has ended."""
        return self._traced or (None if self._last_read() is None else self._last_loop())

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        # Keras on JAX or PyTorch may do without TensorFlow, whose import would cost the job seconds.
        if "tensorflow" not in sys.modules:
            return proceed(call)
        self._examine(call)
        self._last_read, self._in_keras, start = lambda: None, self._in_keras + 1, time.perf_counter()
        clock = job_clock.running[0] if call.method == "fit" and job_clock.running else None
        before = clock.read() if clock else Seconds()
        try:
            result = proceed(call)
        finally:
            self._in_keras -= 1
            if call.method == "fit":
                self._examiner.stop_watching()
        if clock and sum((spent := clock.read().since(before)).values()) >= _LEAST_SECONDS_OF_A_SLOW_FIT:
            self._look(lambda: self._examiner.finished_fit(call, spent))
        if call.method == "predict" and not self._in_keras:
            self._look(lambda: self._call_statistics.predicted(call, time.perf_counter() - start))
        return result

    def on_dataset(self, dataset: Any) -> None:
        from tfspeed.diagnosis.findings.draws import unused_results

        origins.remember(dataset)
        with self._rules_guard:
            unused_results.note_dataset(dataset)

    def patches(self, library: Library) -> Iterator[Patch]:
        return TraceWatcher(self._rules_guard).patches(library)

    def on_stop(self) -> None:
        if "_examiner" in vars(self):
            self._examiner.stop_watching()

    def before_read(self, read: DatasetRead) -> DatasetRead:
        site = tuple((frame.f_code, frame.f_lineno) for frame in outwards(read.caller))
        loop = self._starting = UserLoop(read.dataset, place_of(read.caller), site)
        if read.distributed:
            self._distributed = self._distributed or loop
        elif sys.modules["tensorflow"].inside_function():
            self._traced = loop
        if not read.by_iterator:
            self._note_reading(loop)
        return read

    def after_read(self, result: Any) -> None:
        loop, self._starting, self._traced = self._starting, None, None
        if loop is not None and isinstance(result, Iterator) and can_be_a_key(result):
            self._loops.set(result, loop).by_iterator = True

    def on_next(self, iterator: Any) -> bool:
        if iterator is not self._last_read():
            if (found := self._loops.get(iterator)) is None:
                return False
            self._last_read, self._last_loop = weakref.ref(iterator), weakref.ref(found)
        if (loop := self._last_loop()) is not None:
            loop.requests, loop.is_fresh = loop.requests + 1, True
            if not loop.trains and sys.modules["tensorflow"].inside_function():
                self._read_in_trace = self._last_loop
            # A peek at the labels matters only once there are predictions to compare them with.
            if loop.requests == (1 if self._has_predicted else PEEK_REQUESTS + 1) and not loop.trains:
                self._note_reading(loop)
        return loop is not None and not loop.trains

    def on_other_gradient(self, library: Library) -> None:
        loop = self._feeding
        if library == "jax" and loop is not None and loop.is_fresh:
            loop.is_fresh, loop.gradients = False, loop.gradients + 1
            self._look(lambda: self._call_statistics.took_jax_gradient(loop.gradients))

    def on_other_step(self, iterator: Any) -> None:
        if (loop := self._loops.get(iterator)) is not None:
            loop.is_fresh = True
            self._note_training(loop)

    def around_gradient(self, sources: Any, proceed: Callable[[Any], Any]) -> Any:
        from tfspeed.diagnosis.findings.calls import are_weights

        if not self._in_keras and are_weights(sources):
            self._gradients += 1
            self._look(self._call_statistics.took_gradient)
            self._note_training()
        return proceed(sources)

    def around_compiled_call(self, call: CompiledCall, proceed: Callable[[CompiledCall], Any]) -> Any:
        function, gradients, start = call.function, self._gradients, time.perf_counter()
        traces, given = function.experimental_get_tracing_count(), self._starting
        if not sys.modules["tensorflow"].inside_function():
            self._read_in_trace = lambda: None
        result = proceed(call)
        if function.experimental_get_tracing_count() != traces:
            self._look(lambda: self._call_statistics.traced(function, time.perf_counter() - start))
            if self._gradients != gradients:
                self._training_functions.add(function)
                self._note_training_inside(call, given)
        elif function in self._training_functions:
            if self._read_inside and function in self._read_inside:
                captured, place = self._read_inside.pop(function)
                if (dataset := captured()) is not None:
                    self._examine_dataset(dataset, place, trains=True)
            self._note_training(given)
        return result

    def contribute(self, report: Report) -> Report:
        return replace(report, findings=(*self._findings.values(), *report.findings))

    def _may_come_again(self, loop: UserLoop | None) -> bool:
        """Return whether to take it that this loop, or else this `fit`, recurs, before that has been seen."""
        return False

    def _note_reading(self, loop: UserLoop) -> None:
        from tfspeed.internals.data import datasets

        if datasets.is_eager(loop.dataset) and self._is_new("read", loop.site):
            self._examine_dataset(loop.dataset, loop.place, trains=False)

    def _note_training_inside(self, call: CompiledCall, given: UserLoop | None) -> None:
        """A function that takes gradients has been traced. It trains on what it is given or captures."""
        from tfspeed.internals.data import datasets

        loops = filter(None, map(self._loops.get, (*call.args, *call.kwargs.values())))
        if (loop := given or next(loops, self._read_in_trace())) is not None:
            self._note_training(loop)
        elif (loop := self._trained_in_graph) and (
            captured := datasets.nearest_eager(loop.dataset)
        ) is not None:
            self._read_inside[call.function] = weakref.ref(captured), loop.place
        self._trained_in_graph = None

    def _note_training(self, loop: UserLoop | None = None) -> None:
        """A step is being taken, on this loop's data or else on that which gave the latest element."""
        is_sure, loop = loop or self._traced, loop or self._feeding or self._distributed
        if loop is None or loop.trains:
            return
        from tfspeed.internals.data import datasets

        if not is_sure and loop is not self._distributed:
            # One element before a step may be a peek, or an example with which the model is built.
            self._fed[loop.site], loop.is_fresh = self._fed[loop.site] + loop.is_fresh, False
            if self._fed[loop.site] < 2:
                return
        loop.trains, self._has_predicted = True, False
        if loop is self._traced:
            self._trained_in_graph = loop
        self._found_training(loop)
        dataset = datasets.nearest_eager(loop.dataset)
        if dataset is not None and self._is_new("train", loop.site):
            is_reread = self._has_trained_on.get(dataset) is not None
            again = self._looks["train", loop.site] > 1 or is_reread
            self._has_trained_on.set(dataset, True)
            # A strategy hides its epochs.
            recurs = again or loop is self._distributed or self._may_come_again(loop)
            self._examine_dataset(dataset, loop.place, True, recurs, is_reread)

    def _found_training(self, loop: UserLoop) -> None:
        """This loop has turned out to feed a training."""

    def _examine(self, call: ModelCall) -> None:
        given = call.arguments
        if call.method != "evaluate":
            self._has_predicted = call.method == "predict" and is_dataset(given.get("x"))
        if call.method == "fit" and self._is_new("fit", call.place):
            again = self._looks["fit", call.place] > 1 or self._may_come_again(None)
            self._look(lambda: self._examiner.training(call.model, given, call.place, again))
        elif call.method != "fit" and _has_an_order(given.get("x")) and self._is_new("read", call.place):
            with sys.modules["tensorflow"].init_scope():
                self._look(lambda: self._examiner.inference(call))

    def _examine_dataset(
        self, dataset: Any, place: Place | None, trains: bool, recurs: bool = True, is_reread: bool = False
    ) -> None:
        with sys.modules["tensorflow"].init_scope():
            self._look(lambda: self._examiner.dataset(dataset, place, trains, recurs, is_reread))

    def _is_new(self, *key: object) -> bool:
        """Each place is looked at twice: the second time shows that it is in a loop."""
        self._looks[key] += 1
        return self._looks[key] <= 2

    def _look(self, rules: Callable[[], Iterable[Finding]]) -> None:
        with self._rules_guard, charging(SEARCH):
            for finding in rules():
                key = (finding.code, finding.file, finding.line)
                if key not in self._findings and finding.kind == "wrong" and self._warns_at_once:
                    terminal.warn(finding)
                self._findings[key] = finding


def _has_an_order(data: Any) -> bool:
    return is_dataset(data) or hasattr(type(data), "on_epoch_end")


def place_of(frame: FrameType) -> Place:
    """Return the user's innermost line, also in code that AutoGraph has generated; or else the frame's."""
    from tfspeed.compiler.ir.places import place_in_stack
    from tfspeed.internals.graph import graphs

    return place_in_stack(graphs.current_stack()) or Place(frame.f_code.co_filename, frame.f_lineno)

"""Find a hand-written training loop as it runs, and measure it in the way that its form allows.

A loop over a dataset is given other elements. A tf.function that reads a dataset is called on other datasets.
A loop that makes its own batches is only timed, and so is one in which no gradient is ever taken.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from tfspeed.adapters.calls import is_dataset
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal
from tfspeed.report.outputs import Outputs
from tfspeed.report.parts.profile import Profile
from tfspeed.report.record import Report
from tfspeed.session import session
from tfspeed.session.chain import as_ours
from tfspeed.session.execute import Program, execute_and_then
from tfspeed.session.machine_watcher import MachineWatcher
from tfspeed.session.observer import LOOP, TRAINS, Original, UserLoop, place_of
from tfspeed.session.profile.profiler import ProfileOptions, Profiler
from tfspeed.session.sandbox.enter import enter
from tfspeed.session.sandbox.kept_files import Kept

if TYPE_CHECKING:
    from tfspeed.diagnosis.profile.alternating import ChessClock
    from tfspeed.session.profile.handover import Handover

# A loop that has taken no gradient in this many seconds is taken for the job all the same.
_PATIENCE = 20
_REQUESTS = 12  # that a measurement makes of a loop, about
_TRACE = ("plugins/profile", "*.profile-empty")  # what TensorFlow's profiler writes
_NO_GRADIENT = "No gradient was taken, so the body of the loop at line {} stands for the model."
_INSIDE = "The compiled step builds its own dataset from this one, so the model could not be timed apart."


def run(program: Program, wishes: ProfileOptions, outputs: Outputs) -> None:
    profiler = LoopProfiler(wishes, outputs.quiet)
    profiler.sandbox = enter(
        program, [Kept.of(wishes.trace, name) for name in _TRACE] if wishes.trace else ()
    )
    outputs = replace(outputs, call=profiler.sandbox.outside.call)

    def start() -> None:
        profiler.session = session.start(
            wishes.settings, outputs, after_input=[MachineWatcher()], observer=profiler
        )

    execute_and_then(program, start, profiler.script_ended)


class LoopProfiler(Profiler):
    def __init__(self, wishes: ProfileOptions, quiet: bool) -> None:
        super().__init__(wishes, quiet)
        self._handover: Handover | None = None
        self._measuring: threading.Thread | None = None
        self._training: UserLoop | None = None
        self._served: UserLoop | None = None  # the pass that last asked for an element
        self._untrained: dict[object, tuple[UserLoop, ChessClock]] = {}
        self._turns: ChessClock | None = None
        self._first_site: object = None
        self._substitute: Any = None
        self._depth = 0
        self._weights: dict[int, Any] = {}

    def trained(self, loop: UserLoop | None = None) -> None:
        super().trained(loop)
        self._training = self._training or loop or self.feeding

    def script_ended(self) -> None:
        if self._handover is not None and self._measuring is not None:
            self._handover.end()
            self._measuring.join()
        elif self._untrained:
            self._conclude_untrained(*max(self._untrained.values(), key=lambda seen: _total(seen[1])))
        super().script_ended()

    def _start(self, measure: Callable[["Handover", Budget], Report], most_steps: int | None = None) -> None:
        from tfspeed.session.profile.handover import Handover

        self._handover = Handover(most_steps)
        work = functools.partial(measure, self._handover)
        self._measuring = threading.Thread(
            target=self.conclude, args=(work,), name="tfspeed-profile", daemon=True
        )
        self._measuring.start()

    def _of_loop(self, loop: UserLoop, budget: Budget, step: Any = None, dataset: Any = None) -> Report:
        from tfspeed.diagnosis.profile.rates import afresh

        # Where no count is in sight, a loop is taken to come round.
        arguments = {"x": loop.dataset if dataset is None else dataset, "epochs": 2}
        return self.of_input(arguments, loop.place, budget, step=step and afresh(step, self._rewinding()))

    def _rewinding(self) -> Callable[[], None]:
        first = [(weight, _tf().identity(weight)) for weight in self._weights.values()]

        def rewind() -> None:
            for weight, value in first:
                weight.assign(value)

        return rewind

    # A loop over a dataset

    def next_element(self, original: Original, iterator: Any) -> Any:
        loop = vars(iterator).get(LOOP)
        if self._substitute is not None and loop is self._training:
            return original(self._substitute)
        if loop is None or _tf().inside_function() or self._turns is not None:
            return super().next_element(original, iterator)
        if self._training is None:
            return self._timed(original, iterator, loop)
        if loop.place != self._training.place:
            return super().next_element(original, iterator)
        self._advanced = weakref.ref(iterator)
        if self._handover is None:
            most = loop.steps and max(loop.steps * loop.passes // _REQUESTS, 3)
            self._start(lambda handover, budget: self._of_loop(loop, budget, handover.step), most)
        assert self._handover is not None
        interrupted, self._served = loop is not self._served, loop
        return as_ours(self._handover.turn, interrupted)

    def _timed(self, original: Original, iterator: Any, loop: UserLoop) -> Any:
        from tfspeed.diagnosis.profile.alternating import ChessClock

        _, meter = self._untrained.setdefault(loop.place, (loop, ChessClock()))
        if loop is not self._served:
            meter.side, self._served = None, loop  # What happened between two passes is no step.
        meter.switch("input")
        if _total(meter) > _PATIENCE:
            self._conclude_untrained(loop, meter)
        element = super().next_element(original, iterator)
        meter.switch("model")
        meter.turns += 1
        return element

    def _conclude_untrained(self, loop: UserLoop, meter: "ChessClock") -> NoReturn:
        from tfspeed.diagnosis.profile.measure import judged

        def measure(budget: Budget) -> Report:
            self.note(self._examiner.dataset(loop.dataset, loop.place, True, loop.passes > 1))
            report = self._of_loop(loop, budget)
            [found] = report.parts
            assert isinstance(found, Profile)
            if not found.simulated:
                found = judged(found, meter.each("model"), meter.each("model") + meter.each("input"))
            return _noting(replace(report, parts=(found,)), _NO_GRADIENT.format(loop.place.line))

        self.conclude(measure)

    # A tf.function that reads a dataset

    def looping(self, original: Original, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        swapped = self._substitute is not None and self._training and dataset is self._training.dataset
        return original(self._substitute if swapped else dataset, *args, **kwargs)

    def call_compiled(self, original: Original, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_keras or self._depth or _tf().inside_function():
            return super().call_compiled(original, function, *args, **kwargs)
        if not function.experimental_get_tracing_count():
            self._trace(function, args, kwargs)
        if TRAINS not in vars(function):
            return super().call_compiled(original, function, *args, **kwargs)
        self._enter(function, args)
        try:
            if self._turns is not None and self._turns.repeats:
                self._turns.switch("compiled")
                super().call_compiled(original, function, *args, **kwargs)
                _tf().test.experimental.sync_devices()
                self._turns.switch("again")
            return super().call_compiled(original, function, *args, **kwargs)
        finally:
            self._leave()

    def _trace(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before it runs, since one call may be the whole training."""
        outside, training, gradients = self._advanced, self._training, self.gradients
        self._advanced, self._training = lambda: None, None
        function.get_concrete_function(*args, **kwargs)
        inside, self._advanced, self._training = self._training, outside, training
        if self.gradients == gradients:
            return
        vars(function)[TRAINS] = True
        for value in (*args, *kwargs.values()):
            if is_dataset(value):
                inside = UserLoop(value, place_of(sys._getframe()), 2)
            inside = getattr(value, LOOP, inside)
        if inside is not None:
            self._training = inside
            self.trained(inside)
            self.conclude(functools.partial(self._of_compiled, inside, function, args, kwargs))

    def _of_compiled(
        self, loop: UserLoop, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], budget: Budget
    ) -> Report:
        from tfspeed.internals.data import datasets
        from tfspeed.session.profile.compiled_loops import CompiledLoop

        if (existing := datasets.existing_behind(loop.dataset)) is None:
            raise Refusal("cannot-sample", "the dataset is made inside a tf.function")
        if existing is not loop.dataset:
            return _noting(self._of_loop(loop, budget, dataset=existing), _INSIDE)
        given = any(
            value is loop.dataset or getattr(value, LOOP, None) is loop for value in (*args, *kwargs.values())
        )

        def prepare(dataset: Any) -> Callable[[], object]:
            ours = datasets.iterator(dataset) if loop.by_iterator else dataset

            def swapped(value: Any) -> Any:
                return ours if value is loop.dataset or getattr(value, LOOP, None) is loop else value

            if given:
                return functools.partial(
                    function, *map(swapped, args), **{k: swapped(v) for k, v in kwargs.items()}
                )
            # What the function captures changes only in a new trace, which passes through our hooks.
            self._substitute, again = ours, _tf().function(function.python_function)
            as_ours(functools.partial(again.get_concrete_function, *args, **kwargs), ours=False)
            return functools.partial(again, *args, **kwargs)

        return self._of_loop(loop, budget, CompiledLoop(prepare, not loop.by_iterator).step)

    # A loop that makes its own batches

    def recording(self, original: Original, tape: Any) -> Any:
        if not (self._in_keras or self._depth or _tf().inside_function()) and self.gradients:
            caller = sys._getframe(2)
            self._enter((caller.f_code, caller.f_lasti), ())
            self._depth -= 1
        return original(tape)

    def updating(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return self._then_input(original, *args, **kwargs)

    def gradient(self, original: Original, tape: Any, *args: Any, **kwargs: Any) -> Any:
        sources = _tf().nest.flatten(kwargs.get("sources", args[1:2]))
        self._weights.update((id(source), source) for source in sources if hasattr(source, "assign"))
        return self._then_input(super().gradient, original, tape, *args, **kwargs)

    def _then_input(self, work: Original, *args: Any, **kwargs: Any) -> Any:
        if self._turns is None or self._depth or _tf().inside_function():
            return work(*args, **kwargs)
        self._depth += 1
        self._turns.switch("model")
        try:
            return work(*args, **kwargs)
        finally:
            self._leave()

    def _enter(self, site: object, args: tuple[Any, ...]) -> None:
        self._depth += 1
        if self.feeding is not None and self._turns is None:
            self.trained()
            return
        if self._turns is None:
            self._begin_turns(site, args)
        assert self._turns is not None
        assert self._handover is not None
        if site == self._first_site:
            self._turns.switch(None)
            self._turns.turns += 1
            as_ours(self._handover.turn)
        self._turns.switch("model")

    def _begin_turns(self, site: object, args: tuple[Any, ...]) -> None:
        from tfspeed.adapters.feeds import examples_in
        from tfspeed.diagnosis.profile import alternating

        meter, wishes, examples = alternating.ChessClock(), self.wishes, examples_in(args)
        self._turns, self._first_site = meter, site
        self._start(
            lambda handover, budget: Report(
                parts=(
                    alternating.measure(
                        meter, handover.step, examples, wishes.step_time, wishes.trace, budget
                    ),
                )
            )
        )

    def _leave(self) -> None:
        self._depth -= 1
        if self._turns is not None:
            _tf().test.experimental.sync_devices()
            self._turns.switch("input")


def _tf() -> Any:
    return sys.modules["tensorflow"]


def _total(meter: "ChessClock") -> float:
    return meter.seconds["input"] + meter.seconds["model"]


def _noting(report: Report, note: str) -> Report:
    [found] = report.parts
    assert isinstance(found, Profile)
    return replace(report, parts=(replace(found, notes=(*found.notes, note)),))

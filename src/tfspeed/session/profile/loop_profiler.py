"""Find a hand-written training loop as it runs, and measure it in the way that its form allows.

A loop over a dataset is given other elements. A tf.function that reads a dataset is called on other datasets.
A loop that makes its own batches is only timed, and so is one in which no gradient is ever taken.
"""

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from tfspeed.adapters.calls import is_dataset
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal
from tfspeed.report.outputs import Outputs
from tfspeed.report.parts.profile import Profile
from tfspeed.report.record import Report
from tfspeed.session.dispatch import as_the_script
from tfspeed.session.execute import Program, execute_and_then
from tfspeed.session.machine_watcher import MachineWatcher
from tfspeed.session.observer import UserLoop, place_of
from tfspeed.session.participant import CompiledCall, DatasetRead
from tfspeed.session.profile.profiler import ProfileOptions, Profiler
from tfspeed.session.sandbox.enter import enter
from tfspeed.session.sandbox.kept_files import KeptFolder
from tfspeed.session.session import Session

if TYPE_CHECKING:
    from tfspeed.diagnosis.profile.alternating import SplitTimer
    from tfspeed.session.profile.loop_timers import LoopDriver

# A loop that has taken no gradient in this many seconds is taken for the job all the same.
_SECONDS_WITHOUT_GRADIENT = 20
_REQUESTS = 12  # that a measurement makes of a loop, about
_TRACE = ("plugins/profile", "*.profile-empty")  # what TensorFlow's profiler writes
_NO_GRADIENT = "No gradient was taken, so the body of the loop at line {} stands for the model."
_INSIDE = "The compiled step builds its own dataset from this one, so the model could not be timed apart."


def run(program: Program, options: ProfileOptions, outputs: Outputs) -> None:
    """Carry out `tfspeed profile`: run the script in a sandbox, and measure its first `fit` or loop."""
    profiler = LoopProfiler(options, outputs.quiet)
    kept = [KeptFolder.of(options.trace, name) for name in _TRACE] if options.trace else []
    profiler.sandbox = enter(program, kept)
    outputs = replace(outputs, call=profiler.sandbox.outside.call)
    profiler.session = Session([profiler, MachineWatcher()], outputs)
    execute_and_then(program, profiler.session.start, profiler.script_ended)


class LoopProfiler(Profiler):
    def __init__(self, options: ProfileOptions, quiet: bool) -> None:
        super().__init__(options, quiet)
        self._driver: LoopDriver | None = None
        self._measuring: threading.Thread | None = None
        self._training: UserLoop | None = None
        self._served: UserLoop | None = None  # the loop that last asked for an element
        self._untrained: dict[object, tuple[UserLoop, SplitTimer]] = {}
        self._timer: SplitTimer | None = None
        self._first_site: object = None
        self._substitute: Any = None
        self._depth = 0
        self._weights: dict[int, Any] = {}

    def _note_training(self, loop: UserLoop | None = None) -> None:
        super()._note_training(loop)
        self._training = self._training or loop or self._feeding

    def script_ended(self) -> None:
        if self._driver is not None and self._measuring is not None:
            self._driver.end()
            self._measuring.join()
        elif self._untrained:
            self._measure_untrained_and_exit(*max(self._untrained.values(), key=lambda seen: _total(seen[1])))
        super().script_ended()

    def _start(
        self, measure: Callable[["LoopDriver", Budget], Report], most_steps: int | None = None
    ) -> None:
        from tfspeed.session.profile.loop_timers import LoopDriver

        self._driver = LoopDriver(most_steps)
        work = functools.partial(measure, self._driver)
        self._measuring = threading.Thread(
            target=self.measure_and_exit, args=(work,), name="tfspeed-profile", daemon=True
        )
        self._measuring.start()

    def _profile_loop(self, loop: UserLoop, budget: Budget, step: Any = None, dataset: Any = None) -> Report:
        from tfspeed.diagnosis.profile.rates import rewinding_first

        # Where no count is in sight, a loop is taken to run for more than one epoch.
        arguments = {"x": loop.dataset if dataset is None else dataset, "epochs": 2}
        step = step and rewinding_first(step, self._rewinding())
        return self.profile_input(arguments, loop.place, budget, step=step)

    def _rewinding(self) -> Callable[[], None]:
        first = [(weight, _tf().identity(weight)) for weight in self._weights.values()]

        def rewind() -> None:
            for weight, value in first:
                weight.assign(value)

        return rewind

    # A loop over a dataset

    def around_next(self, iterator: Any, proceed: Callable[[Any], Any]) -> Any:
        loop = self._loops.get(iterator)
        if self._substitute is not None and loop is self._training:
            return proceed(self._substitute)
        if loop is None or _tf().inside_function() or self._timer is not None:
            return proceed(iterator)
        if self._training is None:
            return self._timed(loop, functools.partial(proceed, iterator))
        if loop.place != self._training.place:
            return proceed(iterator)
        if self._driver is None:
            most = loop.steps and max(loop.steps * loop.epochs // _REQUESTS, 3)
            self._start(lambda driver, budget: self._profile_loop(loop, budget, driver.step), most)
        assert self._driver is not None
        interrupted, self._served = loop is not self._served, loop
        return self._driver.turn(interrupted)

    def _timed(self, loop: UserLoop, read: Callable[[], Any]) -> Any:
        from tfspeed.diagnosis.profile.alternating import SplitTimer

        _, timer = self._untrained.setdefault(loop.place, (loop, SplitTimer()))
        if loop is not self._served:
            timer.side, self._served = None, loop  # What happened between two epochs is no step.
        timer.switch("input")
        if _total(timer) > _SECONDS_WITHOUT_GRADIENT:
            self._measure_untrained_and_exit(loop, timer)
        element = read()
        timer.switch("model")
        timer.turns += 1
        return element

    def _measure_untrained_and_exit(self, loop: UserLoop, timer: "SplitTimer") -> NoReturn:
        from tfspeed.diagnosis.profile.measure import with_verdict

        def measure(budget: Budget) -> Report:
            self._examine_dataset(loop.dataset, loop.place, True, loop.epochs > 1)
            report = self._profile_loop(loop, budget)
            [found] = report.parts
            assert isinstance(found, Profile)
            if not found.simulated:
                found = with_verdict(found, timer.each("model"), timer.each("model") + timer.each("input"))
            return _noting(replace(report, parts=(found,)), _NO_GRADIENT.format(loop.place.line))

        self.measure_and_exit(measure)

    # A tf.function that reads a dataset

    def before_read(self, read: DatasetRead) -> DatasetRead:
        read = super().before_read(read)
        is_training = self._training is not None and read.dataset is self._training.dataset
        swaps = read.in_graph and is_training and self._substitute is not None
        return replace(read, dataset=self._substitute) if swaps else read

    def around_compiled_call(self, call: CompiledCall, proceed: Callable[[CompiledCall], Any]) -> Any:
        observed = functools.partial(super().around_compiled_call, call, proceed)
        if self._in_keras or self._depth or _tf().inside_function():
            return observed()
        if not call.function.experimental_get_tracing_count():
            self._trace(call)
        if call.function not in self._training_functions:
            return observed()
        self._enter(call.function, call.args)
        try:
            if self._timer is not None and self._timer.repeats:
                self._timer.switch("compiled")
                observed()
                _tf().test.experimental.sync_devices()
                self._timer.switch("again")
            return observed()
        finally:
            self._leave()

    def _trace(self, call: CompiledCall) -> None:
        """Trace the function before it runs, since one call may be the whole training."""
        outside, training, gradients = self._last_read, self._training, self._gradients
        self._last_read, self._training = lambda: None, None
        try:
            as_the_script(functools.partial(call.function.get_concrete_function, *call.args, **call.kwargs))
        except Exception:  # noqa: BLE001  It is the script's error, which its own call raises next.
            gradients = self._gradients
        inside, self._last_read, self._training = self._training, outside, training
        if self._gradients == gradients:
            return
        self._training_functions.add(call.function)
        for value in (*call.args, *call.kwargs.values()):
            if is_dataset(value):
                inside = UserLoop(value, place_of(sys._getframe()), 2)
            inside = self._loops.get(value) or inside
        if inside is not None:
            self._training = inside
            self._note_training(inside)
            self.measure_and_exit(functools.partial(self._profile_compiled, inside, call))

    def _profile_compiled(self, loop: UserLoop, call: CompiledCall, budget: Budget) -> Report:
        from tfspeed.internals.data import datasets
        from tfspeed.session.profile.loop_timers import CompiledLoop

        if (existing := datasets.nearest_eager(loop.dataset)) is None:
            raise Refusal("cannot-sample", "the dataset is made inside a tf.function")
        if existing is not loop.dataset:
            return _noting(self._profile_loop(loop, budget, dataset=existing), _INSIDE)
        function, args, kwargs = call.function, call.args, call.kwargs

        def is_input(value: object) -> bool:
            return value is loop.dataset or self._loops.get(value) is loop

        def prepare(dataset: Any) -> Callable[[], object]:
            ours = datasets.iterator(dataset) if loop.by_iterator else dataset

            def swapped(value: Any) -> Any:
                return ours if is_input(value) else value

            if any(map(is_input, (*args, *kwargs.values()))):
                return functools.partial(
                    function, *map(swapped, args), **{k: swapped(v) for k, v in kwargs.items()}
                )
            # What the function captures changes only in a new trace, which passes through our hooks.
            self._substitute, again = ours, _tf().function(function.python_function)
            as_the_script(functools.partial(again.get_concrete_function, *args, **kwargs))
            return functools.partial(again, *args, **kwargs)

        return self._profile_loop(loop, budget, CompiledLoop(prepare, not loop.by_iterator).step)

    # A loop that makes its own batches

    def on_tape(self, caller: FrameType) -> None:
        if not (self._in_keras or self._depth or _tf().inside_function()) and self._gradients:
            self._enter((caller.f_code, caller.f_lasti), ())
            self._depth -= 1

    def around_update(self, optimizer: Any, proceed: Callable[[Any], Any]) -> Any:
        return self._timed_as_model(functools.partial(proceed, optimizer))

    def around_gradient(self, sources: Any, proceed: Callable[[Any], Any]) -> Any:
        weights = (source for source in _tf().nest.flatten(sources) if hasattr(source, "assign"))
        self._weights.update((id(weight), weight) for weight in weights)
        return self._timed_as_model(functools.partial(super().around_gradient, sources, proceed))

    def _timed_as_model(self, work: Callable[[], Any]) -> Any:
        """Charge the work to the model, and what follows it to the input."""
        if self._timer is None or self._depth or _tf().inside_function():
            return work()
        self._depth += 1
        self._timer.switch("model")
        try:
            return work()
        finally:
            self._leave()

    def _enter(self, site: object, args: tuple[Any, ...]) -> None:
        self._depth += 1
        if self._feeding is not None and self._timer is None:
            self._note_training()
            return
        if self._timer is None:
            self._start_alternating(site, args)
        assert self._timer is not None
        assert self._driver is not None
        if site == self._first_site:
            self._timer.switch(None)
            self._timer.turns += 1
            self._driver.turn()
        self._timer.switch("model")

    def _start_alternating(self, site: object, args: tuple[Any, ...]) -> None:
        from tfspeed.adapters.inputs import examples_in
        from tfspeed.diagnosis.profile import alternating

        timer, options, examples = alternating.SplitTimer(), self.options, examples_in(args)
        self._timer, self._first_site = timer, site

        def measure(driver: "LoopDriver", budget: Budget) -> Report:
            found = alternating.measure(
                timer, driver.step, examples, options.step_time, options.trace, budget
            )
            return Report(parts=(found,))

        self._start(measure)

    def _leave(self) -> None:
        self._depth -= 1
        if self._timer is not None:
            _tf().test.experimental.sync_devices()
            self._timer.switch("input")


def _tf() -> Any:
    return sys.modules["tensorflow"]


def _total(timer: "SplitTimer") -> float:
    return timer.seconds["input"] + timer.seconds["model"]


def _noting(report: Report, note: str) -> Report:
    [found] = report.parts
    assert isinstance(found, Profile)
    return replace(report, parts=(replace(found, notes=(*found.notes, note)),))

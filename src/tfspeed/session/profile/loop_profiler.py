"""Find a hand-written training loop as it runs, and measure it in the way that its form allows.

A loop over a dataset runs as written for a while, and is then given other elements. A tf.function that reads
a dataset is called on other datasets. A loop that makes its own batches is only timed, and so is one in which
no gradient is ever taken.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from tfspeed.adapters.calls import ModelCall, Proceed, is_dataset
from tfspeed.adapters.frameworks import plain_loops
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.job_clock import COMPILE, INPUT, OTHER, SEARCH, STEP, Account, charging
from tfspeed.place import line_in_words
from tfspeed.refusal import Refusal
from tfspeed.report.parts.profile import Profile, Unmeasured
from tfspeed.report.record import Report
from tfspeed.report.units import counted
from tfspeed.session.dispatch import as_the_script
from tfspeed.session.job_timer import ClockReading
from tfspeed.session.observer import UserLoop, place_of
from tfspeed.session.participant import PEEK_REQUESTS, CompiledCall, DatasetRead, Library
from tfspeed.session.profile import outer_loops, projection
from tfspeed.session.profile.profiler import (
    SHARE_AS_WRITTEN,
    Measure,
    ProfileOptions,
    Profiler,
    noting,
)
from tfspeed.session.profile.projection import Epoch, Projection, Steps

if TYPE_CHECKING:
    from tfspeed.diagnosis.profile.alternating import SplitTimer
    from tfspeed.session.profile.loop_timers import LoopDriver

# A loop that has taken no gradient in this many seconds is taken for the job all the same.
_SECONDS_WITHOUT_GRADIENT = 20
# A loop may count its steps, so it runs as written for only a few, and leaves the rest for the rates.
_LEAST_STEPS, _MOST_STEPS = 4, 100
# After so many steps with no element, the one element before them was only a peek.
_MOST_STEPS_ON_A_PEEK = 8
_MOST_UNFED_GRADIENTS = 50
_NO_DATASET = "a hand-written loop in JAX or PyTorch is profiled only if it reads a tf.data.Dataset"
_NO_GRADIENT = "No gradient was taken, so the body of the loop at {} stands for the model."
_TOO_SHORT = "The loop ended early, so the model's time is that of its real steps."
_FIRST_EPOCH = "to the end of its first epoch"
_LEAST_SECONDS_BETWEEN_EPOCHS = 5
_INSIDE = "The compiled step builds its own dataset from this one, so the model could not be timed apart."


class LoopProfiler(Profiler):
    WANTS_EVERY_CALL = True

    def __init__(self, options: ProfileOptions, quiet: bool, counts_process_start: bool = True) -> None:
        super().__init__(options, quiet, counts_process_start)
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
        self._steps = self._steps_on_element = self._unfed_gradients = 0
        # Of a loop over a dataset:
        self._epoch: Epoch | None = None
        self._epoch_starts: dict[object, ClockReading] = {}  # by site
        self._until = 0.0  # it runs as written
        self._comes_again = False
        self._before_measuring: Account | None = None
        self._ending = threading.RLock()  # A timer's thread may end the measurement too.
        self._has_ended = False

    def _found_training(self, loop: UserLoop) -> None:
        if not self._is_early:
            self._training = self._training or loop

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if call.method == "fit" and (self._epoch is not None or self._timer is not None):
            self.script_ended()
        return super().around_model_call(call, proceed)

    def script_ended(self) -> NoReturn:
        """End the measurement with what it has, since the training takes no more steps."""
        self._ending.acquire()
        self._has_ended = True
        if self._epoch is not None and (self._epoch.end is None or self._has_rates):
            self.timer.end_loop()
            self._epoch.end = self.timer.read()
        self.stop_measuring()
        looped = [seen for seen in self._untrained.values() if seen[0].requests > PEEK_REQUESTS]
        if self._epoch is not None and self._driver is None:
            self._measure_alone(lambda budget: self._profile_sampled_loop(None, budget))
        elif self._driver is None and looped:
            self._measure_untrained(*max(looped, key=lambda seen: _total(seen[1])))
        self._end()

    def stop_measuring(self) -> None:
        if self._driver is not None and self._measuring is not None:
            self._driver.end()
            self._measuring.join()

    @property
    def _has_rates(self) -> bool:
        return self._driver is not None and self._driver.is_released

    def _measure_alone(self, measure: Measure) -> None:
        with charging(SEARCH):
            self._measure(measure)

    def _start(self, measure: Callable[["LoopDriver", Budget], Report]) -> None:
        from tfspeed.session.profile.loop_timers import LoopDriver

        self._driver = driver = LoopDriver()

        def work() -> None:
            try:
                self._measure(functools.partial(measure, driver))
            finally:
                driver.release()

        self._measuring = threading.Thread(target=work, name="tfspeed-profile", daemon=True)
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
        if (
            loop is None
            or _tf().inside_function()
            or self._timer is not None
            or self._in_keras
            or self._is_early
        ):
            return proceed(iterator)
        self._steps_on_element = 0
        if self._training is None:
            if loop.requests == 1:
                self._epoch_starts.setdefault(loop.site, self.timer.read())
            return self._timed(loop, functools.partial(proceed, iterator))
        if loop.site != self._training.site:
            return proceed(iterator)
        if self._has_rates:
            self._comes_again = True
            self.script_ended()
        if self._driver is None:
            with contextlib.suppress(StopIteration):
                if self._goes_on_as_written(loop):
                    return proceed(iterator)
            self._take_over()
        assert self._driver is not None
        interrupted, self._served = loop is not self._served, loop
        element = self._driver.turn(interrupted)
        return proceed(self._after_rates(loop)) if self._has_rates else element

    def on_other_step(self, iterator: Any) -> None:
        super().on_other_step(iterator)
        self._runs_on_tensorflow = False
        with charging(STEP):  # or a few steps would be timed only as far as their dispatch
            plain_loops.finish_steps()

    def on_other_gradient(self, library: Library) -> None:
        super().on_other_gradient(library)
        if self._is_early:
            return
        self._unfed_gradients += self._training is None and self._feeding is None and not self._gradients
        if self._unfed_gradients > _MOST_UNFED_GRADIENTS or "tensorflow" not in sys.modules:
            self._found = Report(parts=(Unmeasured("no-dataset", _NO_DATASET),))
            self._end()

    def _goes_on_as_written(self, loop: UserLoop) -> bool:
        """Read the clock, and return whether the loop may have another of its own elements."""
        now = self.timer.clock.now()
        if self._epoch is None:
            start = self._epoch_starts.get(loop.site) or self.timer.read()
            self._epoch = Epoch(start, Steps(_length(loop.dataset)))
            self._until = now + policy.window(SHARE_AS_WRITTEN * self._begin().seconds)
            self._comes_again, self._served = outer_loops.depth() > 1, loop
            self._project = self._project_loop
        steps = self._epoch.steps
        if loop is not self._served:
            self._comes_again = True
            return False
        steps.note(max(loop.requests - 1, 1), self.timer.read())
        steps.is_cut = steps.taken >= (_LEAST_STEPS if now >= self._until else _MOST_STEPS)
        return not steps.is_cut

    def _take_over(self) -> None:
        assert self._epoch is not None
        self._epoch.end = self.timer.read()
        self._before_measuring = self.timer.clock.enter(SEARCH)
        self._start(lambda driver, budget: self._profile_sampled_loop(driver.step, budget))

    def _after_rates(self, loop: UserLoop) -> Any:
        """Return an iterator that ends the epoch, to time what comes before the next; or else stop."""
        from tfspeed.internals.data import datasets

        assert self._epoch is not None
        self.timer.clock.leave(self._before_measuring)
        steps, is_first = self._epoch.steps, loop is self._training
        may_end = not steps.is_cut or (steps.length is not None and outer_loops.is_for_loop_asking())
        if not (self._comes_again and is_first and may_end and self.sandbox and self.error is None):
            self.script_ended()
        seconds = policy.deadline(SHARE_AS_WRITTEN * self.options.settings.budget)
        deadline = threading.Timer(max(seconds, _LEAST_SECONDS_BETWEEN_EPOCHS), self.script_ended)
        deadline.daemon = True
        deadline.start()
        return datasets.iterator(_tf().data.Dataset.range(0))

    def _profile_sampled_loop(self, step: Any, budget: Budget) -> Report:
        """Take the rates. If the script has too few steps left for them, the clock gives the model's."""
        from tfspeed.diagnosis.profile.measure import with_verdict

        loop, epoch = self._training, self._epoch
        assert loop is not None
        assert epoch is not None
        if step is not None:
            try:
                return self._profile_loop(loop, budget, step)
            except Refusal as refusal:
                if refusal.code != "too-short" or not self._has_ended:
                    raise
        report = self._profile_loop(loop, budget)
        [found], each = report.parts, epoch.steps.each(self.timer.settled)
        assert isinstance(found, Profile)
        if found.simulated or each[STEP] <= 0:
            return report
        found = with_verdict(found, each[STEP], each[STEP] + each[INPUT])
        return noting(replace(report, parts=(found,)), _TOO_SHORT)

    def _project_loop(self, profile: Profile | None) -> Projection | None:
        epoch = self._epoch
        if epoch is None or epoch.end is None:
            return None
        if profile is not None and profile.simulated:
            before = self.timer.settled(epoch.start)
            return projection.of_rates(before, profile, epoch.steps.length, _FIRST_EPOCH)
        return projection.of_loop(epoch, self._comes_again, self.timer.settled, profile)

    def _timed(self, loop: UserLoop, read: Callable[[], Any]) -> Any:
        from tfspeed.diagnosis.profile.alternating import SplitTimer

        longest, timer = self._untrained.setdefault(loop.site, (loop, SplitTimer()))
        if loop.requests > longest.requests:
            self._untrained[loop.site] = loop, timer
        if loop is not self._served:
            timer.side, self._served = None, loop  # What happened between two epochs is no step.
        timer.switch("input")
        if _total(timer) > _SECONDS_WITHOUT_GRADIENT and loop.requests > PEEK_REQUESTS:
            self._measure_untrained(loop, timer)
            self._end()
        element = read()
        timer.switch("model")
        timer.turns += 1
        return element

    def _measure_untrained(self, loop: UserLoop, timer: "SplitTimer") -> None:
        from tfspeed.diagnosis.profile.measure import with_verdict

        def measure(budget: Budget) -> Report:
            self._examine_dataset(loop.dataset, loop.place, True, timer.turns > loop.requests)
            report = self._profile_loop(loop, budget)
            [found] = report.parts
            assert isinstance(found, Profile)
            if not found.simulated:
                found = with_verdict(found, timer.each("model"), timer.each("model") + timer.each("input"))
            return noting(replace(report, parts=(found,)), _NO_GRADIENT.format(line_in_words(loop.place)))

        before, extent = (
            self.timer.settled(self._epoch_starts.get(loop.site) or self.timer.read()),
            f"for {counted(timer.turns, 'step')}",
        )
        self._project = lambda profile: projection.of_rates(before, profile, timer.turns, extent)
        self._measure_alone(measure)

    # A tf.function that reads a dataset

    def before_read(self, read: DatasetRead) -> DatasetRead:
        read = super().before_read(read)
        is_training = self._training is not None and read.dataset is self._training.dataset
        swaps = read.in_graph and is_training and self._substitute is not None
        return replace(read, dataset=self._substitute) if swaps else read

    def around_compiled_call(self, call: CompiledCall, proceed: Callable[[CompiledCall], Any]) -> Any:
        observed = functools.partial(super().around_compiled_call, call, proceed)
        if self._depth or self._epoch is not None or _tf().inside_function() or self._is_early:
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
                with charging(SEARCH):
                    return observed()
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
                inside = UserLoop(value, place_of(sys._getframe()))
            inside = self._loops.get(value) or inside
        if inside is not None:
            self._training = inside
            self._note_training(inside)
            self._project_from_rates(_length(inside.dataset), _FIRST_EPOCH)
            self._measure_alone(functools.partial(self._profile_compiled, inside, call))
            self._end()

    def _profile_compiled(self, loop: UserLoop, call: CompiledCall, budget: Budget) -> Report:
        from tfspeed.internals.data import datasets
        from tfspeed.session.profile.loop_timers import CompiledLoop

        if (existing := datasets.nearest_eager(loop.dataset)) is None:
            raise Refusal("cannot-sample", "the dataset is made inside a tf.function")
        if existing is not loop.dataset:
            return noting(self._profile_loop(loop, budget, dataset=existing), _INSIDE)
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
        if (
            not (self._in_keras or self._depth or _tf().inside_function() or self._is_early)
            and self._gradients
        ):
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
        self._steps_on_element += 1
        is_fed = self._feeding is not None and self._steps_on_element <= _MOST_STEPS_ON_A_PEEK
        if self._timer is None and (is_fed or self._training is not None):
            return
        if self._timer is None:
            self._start_alternating(site, args)
        assert self._timer is not None
        assert self._driver is not None
        if site == self._first_site:
            self._timer.switch(None)
            self._timer.turns += 1
            with charging(SEARCH):
                self._driver.turn()
            self._steps += 1
            if self._has_rates:
                self.script_ended()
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

        self._project = self._project_alternating
        self._start(measure)

    def _project_alternating(self, profile: Profile | None) -> Projection | None:
        seconds, extent = (
            self.timer.settled(self.timer.read()),
            f"for its first {counted(self._steps, 'step')}",
        )
        if profile is not None and profile.simulated:
            before = seconds.having(INPUT, 0).having(STEP, 0).having(OTHER, 0)
            return projection.of_rates(before, profile, self._steps, extent)
        # Only one compiling is sure not to come again in the rest of the training.
        return Projection(seconds, extent, seconds.having(COMPILE, seconds[COMPILE] * self.timer.recompiles))

    def _leave(self) -> None:
        self._depth -= 1
        if self._timer is not None:
            _tf().test.experimental.sync_devices()
            self._timer.switch("input")


def _tf() -> Any:
    return sys.modules["tensorflow"]


def _total(timer: "SplitTimer") -> float:
    return timer.seconds["input"] + timer.seconds["model"]


def _length(dataset: Any) -> int | None:
    from tfspeed.adapters.inputs import FitInput
    from tfspeed.internals.data import datasets

    return FitInput({"x": dataset}).length if datasets.is_eager(dataset) else None

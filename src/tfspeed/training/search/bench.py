"""Run trials on one `fit` of one model, in this process. Arguments and results can be pickled."""

import collections
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.adapters import feeds, state
from tfspeed.adapters.calls import ModelCall, epochs_of
from tfspeed.compiler.ir.stages import Stage
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras import training as internals
from tfspeed.machine import cpu
from tfspeed.refusal import Refusal
from tfspeed.report.parts.training_sweeps import BatchSweep, RateSweep
from tfspeed.training import callbacks, data
from tfspeed.training.plan.settings import Origin, Plan, Recipe, StepSettings
from tfspeed.training.recipes import batch_size, learning_rate, rates, rehearsal
from tfspeed.training.search import identity
from tfspeed.training.search.job import Run, Source, TuningJob
from tfspeed.training.search.moves import FitFacts
from tfspeed.training.step import augment, versions
from tfspeed.training.step.pace import EpochStream, iterator_of
from tfspeed.training.step.stepper import AsWritten, finished
from tfspeed.training.step.versions import StepTrials, Versions

_SAMPLE_SECONDS = 0.3
_LONGEST_EPOCH_AS_A_SAMPLE, _LONGEST_EPOCH_TO_WARM = 6.0, 12.0
_LEAST_STEPS = 4  # where batches come in bursts
_GLANCE_SECONDS, _MOST_GLANCES = 0.02, 100
_BATCHES, _SECONDS_FOR_BATCHES, _SECONDS_TO_COUNT = 16, 3.0, 10.0
_STEPS_IF_UNKNOWN = 10_000
_STREAMS_KEPT = 4
# The sweep of a recipe only has to find a peak, and its batches are large.
_RATES = np.geomspace(1e-5, 100, 105)


@contextlib.contextmanager
def bench_for(
    given: ModelCall,
    borrows: bool,
    clock: Callable[[], float] = time.perf_counter,
) -> Iterator["Bench"]:
    """Prepare trials of a `fit`, or raise a Refusal.

    The model ends as it was, and with `borrows` so do the datasets. Long trials look at `clock` as they go.
    """
    call, written = given, given.original_arguments
    callbacks.require_usual_fit(call.model, call.arguments)
    with contextlib.ExitStack() as stack:

        def lent(dataset: Any, root: Stage | None = None) -> Any:
            needed = borrows or data.writes_files(dataset)
            return stack.enter_context(data.borrowed(dataset, root)) if needed else dataset

        snapshot = stack.enter_context(state.preserved(call.model, borrows))
        x, held_out = call.arguments.get("x"), call.arguments.get("validation_data")
        call = call.with_arguments(x=lent(x, given.ir), validation_data=lent(held_out))
        real = as_written = stack.enter_context(keras_models.adapted(call.arguments))
        if written.get("x") is not x:
            as_written = stack.enter_context(keras_models.adapted({**written, "x": lent(written.get("x"))}))
        yield Bench(
            replace(call, ir=given.ir and data.detached(given.ir)),
            {"written": as_written, "real": real},
            snapshot,
            clock,
        )


class Bench:
    def __init__(
        self,
        given: ModelCall,
        inputs: dict[Source, tf.data.Dataset],
        snapshot: state.Snapshot,
        clock: Callable[[], float],
    ) -> None:
        self._given, self._inputs, self._clock = given, inputs, clock
        self._model, self._arguments = given.model, given.arguments
        self._identity = identity.training(self._model, self._arguments)  # before a step builds the model
        self._streams: collections.OrderedDict[tuple[StepSettings, Source], tuple[EpochStream, float]] = (
            collections.OrderedDict()
        )
        batches, spec = _read(inputs["real"], _BATCHES, _SECONDS_FOR_BATCHES), inputs["real"].element_spec
        if not batches:
            raise Refusal("no-data", "the input gave no batch")
        inputs["resident"] = feeds.resident(batches, spec)
        if data.is_read_once(self._arguments.get("x")):
            inputs["written"] = inputs["real"] = inputs["resident"]  # a generator has only one reader
        self._model.make_train_function()
        written = AsWritten(self._model.train_function, self._model.steps_per_execution, inputs["real"], spec)
        first, *later = _step_times(written, batches[0])
        self._epochs = epochs_of(self._arguments)
        self._batches = data.batches_of(self._arguments) or 0
        steps = self._epochs * self._batches or _STEPS_IF_UNKNOWN
        made = Versions(self._model, spec)
        self._trials = StepTrials(
            made, self._arguments, written, snapshot, batches, steps, statistics.median(later), first
        )

    def answer(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except tf.errors.ResourceExhaustedError:
            raise Refusal("out-of-memory", "it does not fit in memory") from None

    def describe(self) -> TuningJob:
        model, arguments, x = self._model, self._arguments, self._arguments.get("x")
        obstacles = versions.obstacles(model, arguments) | rehearsal.obstacles(model, arguments)
        if not augment.has_accelerator():
            obstacles["augment-on-device"] = (
                "no-accelerator",
                "the model trains on the CPU, so no bus is crossed",
            )
        facts = FitFacts(
            self._trials.step_seconds,
            bool(model.jit_compile),
            keras_models.is_arrays(x),
            isinstance(x, tf.data.Dataset),
            cpu.usable_cores(),
            internals.uses_onednn(),
            obstacles,
        )
        return TuningJob(
            facts,
            Origin(
                identity.machine(),
                self._identity,
                feeds.examples_in(self._trials.batches[0]),
                self._batches or self._counted(),
            ),
            self._given.place,
            self._epochs,
            self._trials.first_step_seconds,
            self._inputs["written"] is not self._inputs["real"],
            model.optimizer is None or rates.is_adaptive(model.optimizer),
        )

    def _counted(self) -> int:
        """The length of a pipeline that does not know it, if one pass is short."""
        if not isinstance(self._arguments.get("x"), tf.data.Dataset):
            return 0
        budget, count = Budget(_SECONDS_TO_COUNT, self._clock), 0
        for count, _ in enumerate(iterator_of(self._inputs["real"]), 1):  # noqa: B007
            if budget.left < 0:
                return 0
        return count

    def check(self, step: StepSettings) -> None:
        made = self._trials.versions
        if step.augment_on_device and made.moved is None:
            made.moved = augment.moved(self._given.ir, self._arguments)
        self._trials.check(step)

    def sample(self, step: StepSettings, source: Source = "real") -> float:
        """Seconds for a step, with its share of the compiling."""
        if (step, source) not in self._streams:
            self._streams[step, source] = self._warm(step, source)
            if len(self._streams) > _STREAMS_KEPT:
                self._streams.popitem(last=False)
        self._streams.move_to_end((step, source))
        stream, rough = self._streams[step, source]
        length = self._length(source)
        if length and length * rough < _LONGEST_EPOCH_AS_A_SAMPLE:
            seconds = stream.over_whole_epochs(_SAMPLE_SECONDS)
        elif source == "resident" or self._trials.step_seconds > _LONGEST_EPOCH_AS_A_SAMPLE / _LEAST_STEPS:
            seconds = stream.seconds_per_step(_SAMPLE_SECONDS)
        else:
            # What was read ahead meanwhile came for free.
            stream.seconds_per_step(_SAMPLE_SECONDS / 3, _LEAST_STEPS)
            seconds = stream.seconds_per_step(_SAMPLE_SECONDS, _LEAST_STEPS)
        _wait_for_quiet()
        return seconds + self._trials.compiling(step)

    def _length(self, source: Source) -> int | None:
        return (
            None if source == "resident" or self._arguments.get("steps_per_epoch") else self._batches or None
        )

    def _warm(self, step: StepSettings, source: Source) -> tuple[EpochStream, float]:
        self.check(step)
        dataset, moved = self._inputs[source], self._trials.versions.moved
        if step.augment_on_device and moved is not None:
            dataset = moved.dataset
            if source == "resident":
                dataset = feeds.resident(_read(dataset, 1, 0), dataset.element_spec)
        if source == "real":
            dataset = data.with_threads(dataset, step.input_threads)
        # Held as tensors, arrays are their own ceiling.
        length = self._length("real" if step.arrays else source)
        stream = EpochStream(
            self._trials.pace(step), self._inputs["real"] if step.arrays else dataset, length
        )
        stream.seconds_per_step(0)
        if self._trials.step_seconds > _SAMPLE_SECONDS:
            return stream, self._trials.step_seconds
        rough = stream.seconds_per_step(_SAMPLE_SECONDS / 3, 2)
        if (
            length
            and self._given.ir is not None
            and source == "real"
            and length * rough < _LONGEST_EPOCH_TO_WARM
        ):
            rough = stream.over_whole_epochs(0)  # finishing the first has filled any cache
        return stream, rough

    def batch_sizes(self, step: StepSettings, sizes: list[int], seconds: float) -> BatchSweep:
        batch, step = self._trials.batches[0], replace(step, arrays=False, augment_on_device=False)
        made = Versions(self._model, batch_size.of_any_size(batch))
        stepper = made.retraced(step)
        pace = made.pace(replace(step, steps_per_execution=min(step.steps_per_execution, 4)), stepper, None)
        return batch_size.fastest(pace, stepper, batch, sizes, Budget(seconds, self._clock))

    def rates(self, recipe: Recipe, seconds: float) -> RateSweep:
        """At the recipe's batch size, with its optimizer."""
        self._trials.snapshot.rewind()
        outer = [] if recipe.optimizer == "script" else [rates.LayerWise.of(self._model, recipe.optimizer)]
        call = self._given
        if recipe.batch_size:
            written = feeds.examples_in(self._trials.batches[0])
            call = data.with_larger_batches(call, data.growth_to(recipe.batch_size, call.arguments, written))
        with keras_models.adapted(call.arguments) as dataset:
            return learning_rate.sweep(self._model, dataset, _RATES, outer, Budget(seconds, self._clock))

    def train(self, plan: Plan, seed: int, seconds: float) -> Run:
        """From the weights that the script starts with. Raises OutOfTime after `seconds`."""
        self._streams.clear()
        self._trials.snapshot.rewind()
        return rehearsal.train(self._given, plan, seed, Budget(seconds, self._clock))


def _read(dataset: tf.data.Dataset, count: int, seconds: float) -> list[Any]:
    batches, budget = [], Budget(seconds)
    for batch in itertools.islice(iterator_of(dataset), count):
        batches.append(batch)
        if budget.left < 0:
            break
    return batches


def _step_times(written: AsWritten, batch: Any) -> list[float]:
    """The first includes the trace."""
    stopwatch = Stopwatch(_SAMPLE_SECONDS, most=11, warm_up=1)
    stopwatch.repeat(lambda: finished(written.one(batch)))
    return stopwatch.laps


def _wait_for_quiet() -> None:
    """A pipeline goes on reading ahead, which would slow the next sample."""
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 4:
            return

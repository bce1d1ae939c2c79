"""Run trials on one `fit` of one model, in this process. Arguments and results can be pickled."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters import input_copies, inputs, state
from tfspeed.adapters.calls import ModelCall, epochs_of
from tfspeed.adapters.inputs import FitInput
from tfspeed.compiler.ir import Stage
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.policy import Clock
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.keras import jax_trainer, keras_models
from tfspeed.machine import cpu
from tfspeed.plan.settings import Origin, Plan, Recipe, StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.parts.training import BatchSweep, RateSweep
from tfspeed.training import callbacks
from tfspeed.training.planned_fit import PlannedFit
from tfspeed.training.recipes import applying, batch_size, learning_rate, progressive, rates
from tfspeed.training.search import identity
from tfspeed.training.search.job import InputVersion, TrainingResult, TuningJob
from tfspeed.training.search.moves import FitFacts
from tfspeed.training.search.step_trials import JaxStepTrials, StepTrials
from tfspeed.training.step import by_framework, variants
from tfspeed.training.step.feed.groups import accelerator_of
from tfspeed.training.step.runner import EpochStream, StepRunner, iterator_of
from tfspeed.training.step.single_step import synchronized
from tfspeed.training.step.variants import StepVariants

_SHARE_HELD_OUT = 0.1  # of arrays, to judge a recipe by, where the script does not validate
_SEED_STRIDE = 7919
_SAMPLE_SECONDS = 0.3
_LONGEST_EPOCH_AS_A_SAMPLE, _LONGEST_EPOCH_TO_WARM = 6.0, 12.0
_LEAST_STEPS = 4  # where batches come in bursts
_POLL_SECONDS, _MOST_POLLS = 0.02, 100
_BATCHES, _SECONDS_FOR_BATCHES, _SECONDS_TO_COUNT = 16, 3.0, 10.0
_STEPS_IF_UNKNOWN = 10_000
_STREAMS_KEPT = 4
# The sweep of a recipe only has to find a peak, and its batches are large.
_RATES = np.geomspace(1e-5, 100, 105)


def _validates(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("validation_data") is not None or bool(arguments.get("validation_split"))


def _recipe_refusals(model: keras.Model, arguments: Mapping[str, Any]) -> dict[str, Refusal]:
    """Return what rules out any "recipe", any change of the "rates", and single moves."""
    kind, found = FitInput(arguments).kind, {"rates": callbacks.own_schedule(model, arguments)}
    if "generator" in (kind, inputs.kind_of(arguments.get("validation_data"))):
        found["recipe"] = Refusal("cannot-repeat", "a generator cannot be read again for each training")
    elif not _validates(arguments) and kind != "arrays":
        reason = "recipes are judged by a validation metric; give fit validation_data"
        found["recipe"] = Refusal("no-validation", reason)
    else:
        found["recipe"] = callbacks.unrepeatable_schedule(arguments)
    if kind == "py-dataset":
        found["batch-size"] = Refusal("own-batches", "a PyDataset makes its own batches")
    if not progressive.augmentations(model):
        found["progressive-augmentation"] = Refusal("no-augmentation", "the model has no random image layers")
    return {name: refusal for name, refusal in found.items() if refusal is not None}


class _Monitor(keras.callbacks.Callback):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget
        self.epochs: list[dict[str, float]] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.budget.check()

    on_test_batch_begin = on_train_batch_begin

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.epochs.append({k: float(v) for k, v in logs.items() if k.startswith("val_") and np.ndim(v) == 0})


def _train_once(given: ModelCall, plan: Plan, seed: int, budget: Budget) -> TrainingResult:
    """Train a `preserved` model by the plan. The seed changes the order and the draws, not the weights."""
    model, arguments = given.model, _reseeded(given.arguments, seed)
    for variable in model.variables:
        if keras_models.is_seed_state(variable):
            variable.assign(variable.numpy() + np.array([seed * _SEED_STRIDE, 0], variable.dtype))
    steering = callbacks.copies_for_trial(arguments)

    def fit(call: ModelCall) -> None:
        drivers = callbacks.listed(call.arguments)[len(callbacks.listed(arguments)) :]
        ours = {"callbacks": [*steering, monitor, *drivers], "verbose": 0}
        keras.Model.fit(model, **{**call.arguments, **ours})

    monitor, start = _Monitor(budget), budget.spent
    # The script's callbacks do not run, but they still settle what the plan may do.
    PlannedFit(replace(given, arguments=arguments), plan).fit(fit)
    final = next(filter(None, reversed(monitor.epochs)), {})
    for callback in steering:
        if getattr(callback, "restore_best_weights", False) and callback.best_weights is not None:
            final = monitor.epochs[callback.best_epoch - arguments.get("initial_epoch", 0)] or final
    return TrainingResult(budget.spent - start, tuple(monitor.epochs), final)


def _reseeded(arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    if FitInput(arguments).kind != "arrays":
        return dict(arguments)  # its shuffles go on from one training to the next
    if not _validates(arguments):
        arguments = {**_shuffled(arguments, 0), "validation_split": _SHARE_HELD_OUT}
    split = FitInput(arguments).split_off_validation()
    return _shuffled(split, seed) if seed and arguments.get("shuffle", True) else split


def _shuffled(arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return the arguments with their arrays in another order. Keras's own shuffle of them takes no seed."""
    order = np.random.default_rng(seed).permutation(int(keras.tree.flatten(arguments["x"])[0].shape[0]))

    def taken(array: Any) -> Any:
        if array is None or hasattr(array, "iloc"):
            return array if array is None else array.iloc[order]
        return tf.gather(array, order) if tf.is_tensor(array) else array[order]

    arrays = {name: keras.tree.map_structure(taken, arguments.get(name)) for name in inputs.ARRAY_ARGUMENTS}
    return {**arguments, **arrays}


@contextlib.contextmanager
def trial_runner_for(given: ModelCall, borrows: bool, clock: Clock | None = None) -> Iterator["TrialRunner"]:
    """Prepare trials of a `fit`, or raise a Refusal.

    The model ends as it was, and with `borrows` so do the datasets. Long trials look at `clock` as they go.
    """
    callbacks.require_usual_fit(given.model, given.arguments)
    if callbacks.has_progressive(given.arguments):
        raise Refusal("own-function", "the script has progressive callbacks, which trials do not run")
    with contextlib.ExitStack() as stack:

        def borrow(dataset: Any, root: Stage | None = None) -> Any:
            needed = borrows or input_copies.writes_files(dataset)
            return stack.enter_context(input_copies.borrowed(dataset, root)) if needed else dataset

        snapshot = stack.enter_context(state.preserved(given.model, borrows))
        x, held_out = given.arguments.get("x"), given.arguments.get("validation_data")
        written = given.original_arguments
        call = given.with_arguments(x=borrow(x, given.ir), validation_data=borrow(held_out))
        real = as_written = stack.enter_context(FitInput(call.arguments).batches())
        if written.get("x") is not x:
            as_written = stack.enter_context(FitInput({**written, "x": borrow(written.get("x"))}).batches())
        call = replace(call, ir=given.ir and input_copies.detached(given.ir))
        clock = clock or policy.current().clock
        runner = TrialRunner(call, {"written": as_written, "real": real}, snapshot, clock)
        stack.callback(runner.close_streams)  # before the datasets get their seeds back
        yield runner


class TrialRunner:
    """Answers a search's requests: it checks and times settings, makes sweeps, and runs whole trainings."""

    def __init__(
        self,
        call: ModelCall,
        datasets: dict[InputVersion, tf.data.Dataset],
        snapshot: state.Snapshot,
        clock: Clock,
    ) -> None:
        self._call, self._datasets, self._clock = call, datasets, clock
        self._model, self._arguments, self._data = call.model, call.arguments, FitInput(call.arguments)
        # This comes first, since a step may build the model.
        self._identity = identity.describe_training(call.model, call.arguments)
        self._streams: dict[tuple[StepSettings, InputVersion], tuple[EpochStream, float]] = {}
        batches, spec = _read(datasets["real"], _BATCHES, _SECONDS_FOR_BATCHES), datasets["real"].element_spec
        if not batches:
            raise Refusal("no-data", "the input gave no batch")
        datasets["resident"] = inputs.resident(batches, spec)
        if self._data.kind == "generator":
            datasets["written"] = datasets["real"] = datasets["resident"]  # a generator has only one reader
        if is_jax := by_framework.is_jax():
            if self._data.kind == "arrays":  # Keras cuts those without tf.data.
                datasets["written"] = datasets["real"] = self._data.batches_for_jax()
            jax_trainer.build_for(self._model, tf.nest.map_structure(_as_numpy, batches[0]))
        self._model.make_train_function()
        keras_step = by_framework.keras_step(self._model, self._model.train_function, spec)
        if is_jax:
            keras_step.require_harmless(batches[0])
        stopwatch = Stopwatch(_SAMPLE_SECONDS, most=11, warm_up=1)
        seconds = statistics.median(stopwatch.repeat(lambda: synchronized(keras_step.run(batches[0]))))
        self._batches = self._data.steps or 0
        steps = epochs_of(call.arguments) * self._batches or _STEPS_IF_UNKNOWN
        self._variants = by_framework.variants_of(self._model, keras_step, batches[0])
        real, first = datasets["real"], stopwatch.laps[0]
        self._trials = (JaxStepTrials if is_jax else StepTrials)(
            self._variants, call, real, snapshot, batches, steps, seconds, first
        )

    def answer(self, method: str, *arguments: Any) -> Any:
        """Call the public method of this name, as a `RunTrial` asks for."""
        try:
            return getattr(self, method)(*arguments)
        except tf.errors.ResourceExhaustedError:
            raise Refusal("out-of-memory", "it does not fit in memory") from None

    def describe(self) -> TuningJob:
        model, kind, trials = self._model, self._data.kind, self._trials
        refusals = variants.refusals(model, self._arguments) | _recipe_refusals(model, self._arguments)
        if not by_framework.is_jax() and accelerator_of(model) is None:
            reason = "the model trains on the CPU, so there is no device to send batches to"
            refusals["augment-on-device"] = Refusal("no-accelerator", reason)
        facts = FitFacts(
            trials.step_seconds,
            bool(model.jit_compile),
            kind == "arrays",
            kind == "dataset",
            cpu.usable_cores(),
            keras_models.uses_onednn(),
            refusals,
        )
        size, batches = inputs.examples_in(trials.batches[0]), self._batches or self._counted()
        return TuningJob(
            facts,
            Origin(identity.describe_machine(), self._identity, size, batches),
            self._call.place,
            epochs_of(self._arguments),
            trials.first_step_seconds,
            self._datasets["written"] is not self._datasets["real"],
            model.optimizer is None or rates.is_adaptive(model.optimizer),
        )

    def _counted(self) -> int:
        """Count the batches of a pipeline that does not know its length. Return 0 if that takes long."""
        if self._data.kind != "dataset":
            return 0
        budget, count = Budget(_SECONDS_TO_COUNT, self._clock), 0
        for count, _ in enumerate(iterator_of(self._datasets["real"]), 1):  # noqa: B007
            if budget.left < 0:
                return 0
        return count

    def check(self, step: StepSettings) -> None:
        self._trials.check(step)

    def sample(self, step: StepSettings, source: InputVersion = "real") -> float:
        """Return the seconds for a step with these settings, with its share of the compiling."""
        # The streams are kept in the order of their last use.
        key = step, source
        stream, rough = self._streams.pop(key) if key in self._streams else self._warm(*key)
        self._streams[key] = stream, rough
        if len(self._streams) > _STREAMS_KEPT:
            self._streams.pop(next(iter(self._streams)))[0].close()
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
        return seconds + self._trials.compile_seconds_per_step(step)

    def close_streams(self) -> None:
        while self._streams:
            self._streams.popitem()[1][0].close()

    def _length(self, source: InputVersion) -> int | None:
        reads_all = source != "resident" and not self._arguments.get("steps_per_epoch")
        return self._batches if reads_all and self._batches else None

    def _warm(self, step: StepSettings, source: InputVersion) -> tuple[EpochStream, float]:
        """Return a stream that has paid all that is paid once, and a rough time for its step."""
        self.check(step)
        dataset = self._datasets[source]
        if source == "real":
            dataset = inputs.with_threads(dataset, step.input_threads)
        # Read without tf.data, arrays are their own ceiling.
        is_own_ceiling = step.arrays or (self._data.kind == "arrays" and by_framework.is_jax())
        if is_own_ceiling:
            dataset = self._datasets["real"]
        length = self._length("real" if is_own_ceiling else source)
        stream = EpochStream(self._trials.runner(step, splits=source == "real"), dataset, length)
        stream.seconds_per_step(0)
        if self._trials.step_seconds > _SAMPLE_SECONDS:
            return stream, self._trials.step_seconds
        rough = stream.seconds_per_step(_SAMPLE_SECONDS / 3, 2)
        may_cache = self._call.ir is not None and source == "real"
        if may_cache and length and length * rough < _LONGEST_EPOCH_TO_WARM:
            rough = stream.over_whole_epochs(0)  # finishing the first has filled any cache
        return stream, rough

    def batch_sizes(self, step: StepSettings, sizes: list[int], seconds: float) -> BatchSweep:
        batch = self._trials.batches[0]
        step = replace(step, steps_per_execution=min(step.steps_per_execution, 4), augment_on_device=False)
        spec = batch_size.of_any_size(batch)
        if by_framework.is_jax():  # A loop is compiled for one size.
            runner = StepRunner(self._variants.single_step(step))
        else:
            any_size = StepVariants(self._model, replace(self._variants.keras_step, spec=spec))
            runner = any_size.runner(step, any_size.retraced(step))
        return batch_size.sweep(runner, batch, sizes, Budget(seconds, self._clock))

    def rates(self, recipe: Recipe, seconds: float) -> RateSweep:
        """Sweep the learning rate at the recipe's batch size, with its optimizer."""
        self._trials.snapshot.rewind()
        model, written = self._model, inputs.examples_in(self._trials.batches[0])
        outer = [] if recipe.optimizer == "script" else [rates.LayerWiseOptimizer.of(model, recipe.optimizer)]
        growth = applying.growth_to(recipe.batch_size, self._arguments, written)
        with FitInput(applying.with_larger_batches(self._call, growth).arguments).batches() as dataset:
            return learning_rate.sweep(model, dataset, _RATES, outer, Budget(seconds, self._clock))

    def train(self, plan: Plan, seed: int, seconds: float) -> TrainingResult:
        """Train by the plan from the script's first weights. Raise OutOfTime after `seconds`."""
        self.close_streams()
        self._trials.snapshot.rewind()
        return _train_once(self._call, plan, seed, Budget(seconds, self._clock))


def _as_numpy(part: Any) -> Any:
    if part is not None and not isinstance(part, tf.Tensor):
        raise Refusal("not-dense", "on JAX, only batches of dense tensors are tried")
    return part if part is None else part.numpy()


def _read(dataset: tf.data.Dataset, count: int, seconds: float) -> list[Any]:
    """Return the first `count` batches, or as many as come in `seconds`."""
    batches, budget = [], Budget(seconds)
    for batch in itertools.islice(iterator_of(dataset), count):
        batches.append(batch)
        if budget.left < 0:
            break
    return batches


def _wait_for_quiet() -> None:
    """Wait until pipelines have stopped reading ahead, which would slow the next sample."""
    for _ in range(_MOST_POLLS):
        before = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - before < _POLL_SECONDS / 4:
            return

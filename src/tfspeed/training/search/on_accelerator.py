"""Start a `fit` on an accelerator in its final form, since each other form of the step is compiled anew."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import inputs
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.compiler.ir import Batch, Stage, Trait
from tfspeed.experiment import policy
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.internals.keras import step_traces
from tfspeed.refusal import Refusal
from tfspeed.runtime import device_memory
from tfspeed.training import callbacks
from tfspeed.training.search.payback import TuningState
from tfspeed.training.step import checks
from tfspeed.training.step.feed import pipelines
from tfspeed.training.step.feed.arrays import ArrayBatches
from tfspeed.training.step.feed.groups import Feed
from tfspeed.training.step.runner import StepRunner
from tfspeed.training.step.single_step import Progress, bytes_per_example, synchronized
from tfspeed.training.step.variants import StepVariants

# XLA keeps about one in so many of a step's tensors at once.
_TENSORS_PER_BUFFER = 4


@dataclass(frozen=True)
class ChosenFeed:
    feed: Feed
    last_rows: int  # of an epoch's short last batch, or 0 if none is known to come


def choose_feed(
    call: ModelCall,
    dataset: Any,
    device: str,
    skip: frozenset[str],
    steps_left: Callable[[int], int],
    steps_to_come: Callable[[int], int],
) -> ChosenFeed | None:
    """Return the feed for Keras's dataset if there is one, or raise Refusal. Nothing is read or sent yet."""
    model, arguments, data = call.model, call.arguments, FitInput(call.arguments)
    if (refusal := callbacks.why_not_grouped(model, arguments)) is not None:
        raise refusal
    if not isinstance(dataset, tf.data.Dataset) or data.kind not in ("arrays", "dataset"):
        return None
    is_arrays = data.kind == "arrays"
    root = pipelines.require_readable_ahead(model, dataset, is_arrays)
    last_rows = 0 if data.step_limit else _last_rows(root) if root else data.examples % (data.batch_size or 1)
    if is_arrays and "arrays" not in skip and not (data.step_limit or arguments.get("shuffle") == "batch"):
        with contextlib.suppress(Refusal):
            arrays = ArrayBatches(dataset, arguments, device)
            if arrays.bytes_to_place <= device_memory.room(device):
                return ChosenFeed(arrays, last_rows)
    if "augment-on-device" in skip:
        return None
    to_come = steps_to_come if pipelines.why_not_split(arguments) is None else None
    feed = pipelines.PipelineBatches(dataset, device, steps_left, None, to_come, "batch-map" not in skip)
    return ChosenFeed(feed, last_rows)


def _last_rows(stage: Stage) -> int:
    while stage.has(Trait.MAPS | Trait.KEEPS_ALL) and stage.inputs:
        stage = stage.source
    is_known = isinstance(stage, Batch) and not stage.drops_remainder and stage.source.length > 0
    return stage.source.length % stage.size if is_known and isinstance(stage, Batch) else 0


@dataclass(eq=False)
class FedStart:
    """Takes all steps from a feed, and notes the first batch as `_FirstSteps` notes the first ones."""

    chosen: ChosenFeed
    known: TuningState
    runner_for: Callable[[], tuple[StepVariants, StepRunner]]
    shapes: list[str] = field(default_factory=list)
    usual_batch: Any = field(default=None, repr=False)
    runner: StepRunner | None = None
    is_late: bool = False  # whether an epoch has been taken by others, for whom the step was compiled
    _compiling: threading.Thread | None = None

    @property
    def has_ended(self) -> bool:
        return self.runner is not None and self.runner.has_ended

    def begin_epoch(self) -> None:
        self.is_late |= self.runner is None
        if self.runner is not None:
            self.runner.begin_epoch()

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if self.runner is not None:
            return self.runner.advance(iterator, index, room)
        group, clock, known = self.chosen.feed.group_at(iterator, index), policy.current().clock, self.known
        self.usual_batch, start, is_first = group.batch(index), clock(), known.first_rows is None
        self.shapes.append(inputs.shapes_of(self.usual_batch))
        known.first_rows = known.first_rows or inputs.examples_in(self.usual_batch)
        variants, runner = self.runner_for()
        # This is the moment at which Keras traces its step, so an error here is the script's.
        trace = runner.step.trace_for(self.usual_batch)
        runner.loop_on(self.usual_batch, head_start=1)
        if is_first and not self.is_late and variants.model.jit_compile:
            with contextlib.suppress(Refusal), rejecting_failures():
                self._compile_last_batch(variants, runner, trace)
        self.runner, runner.make_room = runner, runner.make_room and self._make_room
        done, logs = runner.take_from(group, index, 1)
        if is_first:
            logs, known.first_step_seconds = synchronized(logs), clock() - start + known.seconds_traced_ahead
        return done, logs

    def close(self) -> None:
        """Take no more steps. A cycle would keep the input's arrays on the device during the next `fit`."""
        self._wait_for_compiling()
        del self.runner_for
        self.runner = None

    def _wait_for_compiling(self) -> None:
        if self._compiling is not None:
            self._compiling.join()

    def _make_room(self) -> None:
        self._wait_for_compiling()
        self.chosen.feed.release()

    def _compile_last_batch(self, variants: StepVariants, runner: StepRunner, usual: Any) -> None:
        """Compile the step for the epoch's short last batch meanwhile, on copies of the variables."""
        rows, device = self.chosen.last_rows, self.chosen.feed.device
        # Keras keeps the trace, so it must be the one that it would make: a part of fixed size stays so.
        sizes = {part.shape[0] for part in tf.nest.flatten(self.usual_batch)}
        varies = all(part.shape[0] is None for part in tf.nest.flatten(variants.spec))
        if not (varies and len(sizes) == 1 and 0 < rows < min(sizes)) or variants.model.stop_training:
            return
        checks.require_loopable(usual, variants.contents(usual))
        batch = tf.nest.map_structure(lambda part: part[:rows], self.usual_batch)
        # Keras would trace this at the end of the epoch, and none of the script's Python runs until then.
        trace = runner.step.trace_for(batch)
        checks.require_loopable(trace, variants.contents(trace))
        held = [variable.value for variable in _variables_of(variants.model)]
        needed = 2 * device_memory.bytes_of(held) + rows * bytes_per_example(trace) // _TENSORS_PER_BUFFER
        if needed > device_memory.room(device):
            return

        def rehearse() -> None:
            with contextlib.suppress(tf.errors.OpError), tf.device(device):
                step_traces.call_on_stand_ins(trace, batch)

        self._compiling = threading.Thread(target=rehearse, name="tfspeed-last-batch")
        self._compiling.start()


def _variables_of(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *getattr(model.optimizer, "variables", ())]


def reasons(start: FedStart) -> Mapping[str, str | Refusal]:
    """Return what the start has done or why it has not, by the name of the setting."""
    found: dict[str, str | Refusal] = {**start.chosen.feed.summary()}
    loop = None if start.runner is None else start.runner.compiled_loop
    if loop is not None and (loop.steps or loop.failure):
        found["steps-per-execution"] = loop.failure or f"up to {loop.size} steps are one program of XLA's"
    return found

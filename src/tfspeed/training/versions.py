"""The versions of one model's train step: making them, checking them, and what their compiling costs."""

import collections
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfspeed.experiment.engine import Rejected
from tfspeed.internals import keras_models
from tfspeed.models import feeds
from tfspeed.training import callbacks, checks, data, precision
from tfspeed.training.augment import Moved
from tfspeed.training.changes import Change, LoggedAsByKeras
from tfspeed.training.checks import Contents, Effect
from tfspeed.training.moves import OF_PRECISION, Obstacle, failure
from tfspeed.training.pace import Grouped, Pace, iterator_of
from tfspeed.training.plan import Step
from tfspeed.training.rows import Rows, against_rows
from tfspeed.training.stepper import Stepper


def obstacles(model: keras.Model, arguments: Mapping[str, Any], memory: int | None) -> dict[str, Obstacle]:
    """By move: what can be told without a trace."""
    found = {name: precision.against(model, name.removeprefix("precision-")) for name in OF_PRECISION}
    found["steps-per-execution"] = callbacks.against_grouping(model, arguments)
    if keras_models.is_arrays(arguments.get("x")):
        found["arrays"] = against_rows(arguments, memory)
    if not all(layer.supports_jit for layer in keras_models.all_layers(model)):
        found["xla"] = "not-compilable", "a layer of the model does not support XLA"
    elif not model.jit_compile and keras_models.is_deterministic():
        found["xla"] = "not-compilable", "the script asks for deterministic ops, and XLA lacks some of those"
    elif not model.jit_compile and any(
        isinstance(layer, keras.layers.Embedding) for layer in keras_models.all_layers(model)
    ):
        found["xla"] = "hides-errors", "XLA would clamp an embedding's bad indices, which now raise an error"
    return {name: obstacle for name, obstacle in found.items() if obstacle is not None}


class Versions:
    def __init__(self, model: keras.Model, spec: Any, usual_rows: int | None = None) -> None:
        """`usual_rows` is needed where the script will see the logs."""
        self.model, self.spec = model, spec
        self._logging: list[Change] = [LoggedAsByKeras(model, usual_rows)] if usual_rows else []
        self.moved: Moved | None = None
        self._mixed = functools.cache(
            lambda dtype: precision.Mixed.of(model, dtype, self.moved.spec if self.moved else spec)
        )
        self._steppers: dict[object, tuple[Stepper, Contents]] = {}

    def uses_xla(self, step: Step) -> bool:
        return bool(self.model.jit_compile) if step.xla is None else step.xla

    def traced(
        self, step: Step, outer: Sequence[Change] = (), inner: Sequence[Change] = ()
    ) -> tuple[Stepper, Contents]:
        """The changes lie outside and inside that of the precision. Raises Rejected."""
        try:
            mixed: list[Change] = [] if step.precision == "float32" else [self._mixed(step.precision)]
            changes = (*self._logging, *outer, *mixed, *inner)
            moved = self.moved if step.augment_on_device else None
            key = (changes, self.uses_xla(step), moved)
            if key not in self._steppers:
                spec, on_host = (moved.dataset.element_spec, [moved]) if moved else (self.spec, [])
                stepper = Stepper(self.model, spec, changes, self.uses_xla(step), on_host)
                self._steppers[key] = stepper, Contents.of(stepper.traced, self.model)
        except (TypeError, ValueError) as error:
            # Such as that of a model which needs to know its batch size.
            raise Rejected("cannot-trace", f"the step cannot be traced so: {failure(error)[1]}") from error
        checks.require_legal(step, self._steppers[key][1])
        return self._steppers[key]

    def pace(self, step: Step, stepper: Stepper, rows: Rows | None) -> Grouped:
        group = max(step.steps_per_execution, self.model.steps_per_execution)
        return Grouped(stepper, group, rows if step.arrays else None)


@dataclass
class Trials:
    """Checks and paces for a model that is `preserved`, with `rewind` to start again."""

    versions: Versions
    arguments: Mapping[str, Any]
    written: Pace
    rewind: Callable[[], None]
    batches: Sequence[Any]
    steps: float  # over which compiling has to be repaid
    step_seconds: float
    first_step_seconds: float
    live: bool = False  # whether the script's own training goes on afterwards
    _compile_seconds: dict[Stepper, float] = field(default_factory=dict)
    _seeded: bool = False

    @functools.cached_property
    def rows(self) -> Rows:
        return Rows.of(self.arguments)

    def pace(self, step: Step) -> Pace:
        # A step of the script's own function would use up its seeded draws.
        if not step.changes_function and not (self.live and self._seeded):
            return self.written
        return self.versions.pace(step, self.versions.traced(step)[0], self.rows if step.arrays else None)

    def check(self, step: Step) -> None:
        """Raises Rejected."""
        if not step.changes_function:
            return
        stepper, contents = self.versions.traced(step)
        self._seeded |= contents.seeded
        if self.live and contents.observable:
            raise Rejected("side-effects", "the step calls Python or writes, so it cannot be tried out")
        model, batch = self.versions.model, self.batches[0]
        given = (
            next(iterator_of(self.versions.moved.dataset))
            if self.versions.moved and step.augment_on_device
            else batch
        )
        start = time.perf_counter()
        new = Effect.of(model, self._one_step(step, stepper, given), self.rewind)
        if self.versions.uses_xla(step):
            self._compile_seconds.setdefault(stepper, time.perf_counter() - start)
            if (compiling := self.compiling(step)) > self.step_seconds:
                reason = f"compiling for every shape would take about {compiling * self.steps:.0f} s"
                raise Rejected("compile-time", reason)
        reference, batch = self.pace(Step()), self.rows.batch(0) if step.arrays else batch
        old = Effect.of(model, lambda: reference.one(batch), self.rewind)
        checks.require_alike(new, old, checks.tolerance(step, contents))

    def _one_step(self, step: Step, stepper: Stepper, batch: Any) -> Callable[[], Any]:
        """In the very graph that would be used."""
        if step.arrays:
            return lambda: stepper.from_rows(self.rows, 0, 1)[1]
        if step.steps_per_execution == 1:
            return lambda: stepper.one(batch)
        iterator = iterator_of(feeds.resident([batch], stepper.spec))
        return lambda: stepper.from_iterator(iterator, 1)[1]

    def compiling(self, step: Step) -> float:
        """XLA's seconds for all the shapes of the training, shared out over its steps."""
        if not self.versions.uses_xla(step):
            return 0.0
        seconds = self.first_step_seconds
        if step.changes_function:
            seconds = self._compile_seconds.get(self.versions.traced(step)[0], seconds)
        return seconds * _shapes_to_expect(self.batches, self.versions.spec, self.steps) / self.steps


def _shapes_to_expect(batches: Sequence[Any], spec: Any, steps: float) -> float:
    if data.has_steady_shapes(spec):
        return 2  # a full batch, and the last one
    seen = collections.Counter(
        tuple(str(part.shape) for part in tf.nest.flatten(batch) if tf.is_tensor(part)) for batch in batches
    )
    # The share of shapes that came only once estimates the chance that the next is new (Good and Turing).
    return len(seen) + 1 + steps * list(seen.values()).count(1) / len(batches)

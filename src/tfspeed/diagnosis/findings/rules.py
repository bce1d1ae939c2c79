"""Apply every rule that looks at a dataset or a model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.adapters.calls import epochs_of
from tfspeed.adapters.inputs import FitInput, kind_of
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.frontend.lift import lift
from tfspeed.diagnosis.findings import randomness, shuffles, sources, steps
from tfspeed.diagnosis.findings.subject import Examined
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget, OutOfTime, run_within
from tfspeed.failures import Guard
from tfspeed.internals.data import selfcheck
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Finding

_OF_THE_GRAPH = (
    randomness.frozen_augmentation,
    randomness.frozen_shuffle,
    randomness.shared_draw,
    randomness.racing_seeds,
    sources.float64_elements,
    sources.small_files,
)
# These read a few examples, from a source that may never answer.
_OF_THE_DATA = (shuffles.small_shuffle, sources.oversized_images)
_MOST_SECONDS = 10


@dataclass
class Examiner:
    """Applies the rules, and remembers just enough to see a fault that spans two datasets."""

    _sides: list[shuffles.SplitSide] = field(default_factory=list)  # the latest that were read
    _guards: dict[str, Guard] = field(default_factory=dict)  # by the name of the rule

    def dataset(
        self, dataset: tf.data.Dataset, place: Place | None, trains: bool, recurs: bool = True
    ) -> list[Finding]:
        return self._of(_read(dataset, place, trains, recurs))

    def training(
        self, model: Any, arguments: Mapping[str, Any], place: Place | None, again: bool = False
    ) -> list[Finding]:
        """Examine a `fit` with these arguments. The model may be None. `again` means that the call recurs."""
        x, found = arguments.get("x"), []
        batch, inputs = getattr(x, "batch_size", None), None
        if isinstance(x, tf.data.Dataset):
            pipeline = _read(x, place, True, again or epochs_of(arguments) > 1)
            found, batch = self._of(pipeline), batch_size(pipeline.root)
            inputs = x.element_spec[0] if isinstance(x.element_spec, tuple) else x.element_spec
        elif kind_of(x) == "arrays":
            found = self._apply(sources.float64_data, x, place)
            batch, inputs = FitInput(arguments).batch_size, x
        if isinstance(validation := arguments.get("validation_data"), tf.data.Dataset):
            found += self.dataset(validation, place, trains=False)
        return found if model is None else [*found, *self._of_model(model, batch, inputs, place)]

    def _of(self, pipeline: Examined) -> list[Finding]:
        found = [finding for rule in _OF_THE_GRAPH for finding in self._apply(rule, pipeline)]
        found += self._apply(self._leaking_split, pipeline)

        def look_at_data() -> None:
            for rule in _OF_THE_DATA:
                found.extend(self._apply(rule, pipeline))

        if pipeline.trains:
            run_within(Budget(policy.deadline(_MOST_SECONDS)), look_at_data)
        return list(found)

    def _leaking_split(self, pipeline: Examined) -> Iterator[Finding]:
        yield from shuffles.leaking_split(pipeline, self._sides)
        sides = [side for side in shuffles.sides_of(pipeline) if not side.is_a_peek]
        self._sides = [*self._sides, *sides][-16:]

    def _of_model(self, model: Any, batch: object, inputs: Any, place: Place | None) -> Iterator[Finding]:
        yield from self._apply(steps.unscaled_model_step, model)
        yield from self._apply(steps.eager_model, model, place)
        yield from self._apply(steps.off_multiples, model, batch if isinstance(batch, int) else None, place)
        yield from self._apply(steps.unused_gpus, model, place)
        yield from self._apply(steps.shrinking_model, model, inputs, place)

    def _apply(self, rule: Callable[..., Iterable[Finding]], *arguments: Any) -> list[Finding]:
        """Return the rule's findings. If it fails, or has nothing to read, only those are lost."""
        name = rule.__name__.strip("_").replace("_", "-")
        guard = Guard(f"looking for {name}", "Only that finding may be missing.")
        with self._guards.setdefault(name, guard), contextlib.suppress(Refusal, OutOfTime):
            return list(rule(*arguments))
        return []


def _read(dataset: tf.data.Dataset, place: Place | None, trains: bool, recurs: bool) -> Examined:
    selfcheck.require_supported()
    return Examined(lift(dataset).root, place, trains, recurs)


def distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple({(found.code, found.file, found.line): found for found in findings}.values())

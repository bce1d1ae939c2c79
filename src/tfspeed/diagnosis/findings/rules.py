"""Apply every rule that looks at a dataset or a model."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.adapters.calls import ModelCall, epochs_of
from tfspeed.adapters.inputs import FitInput, kind_of
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.frontend.lift import outline
from tfspeed.compiler.ir import Kind, Stage, walk
from tfspeed.diagnosis.findings import (
    batches,
    costs,
    mixing,
    overlap,
    script,
    sources,
    splits,
    steps,
    validation,
)
from tfspeed.diagnosis.findings.draws import (
    early_draws,
    frozen_draws,
    python_draws,
    python_seeds,
    randomness,
    unused_results,
)
from tfspeed.diagnosis.findings.pairs import augmentation, flows, interpolation, predictions, zips
from tfspeed.diagnosis.findings.subject import Examined, losses_of
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget, OutOfTime, run_within
from tfspeed.experiment.job_clock import Seconds
from tfspeed.failures import Guard
from tfspeed.internals.data import selfcheck
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Finding

_OF_THE_GRAPH = (
    unused_results.unused_stage,  # which may be the cause of the others
    randomness.frozen_augmentation,
    randomness.frozen_shuffle,
    randomness.shared_draw,
    randomness.racing_seeds,
    frozen_draws.frozen_draw,
    frozen_draws.repeated_draws,
    early_draws.early_draw,
    python_seeds.reseeding_map,
    zips.shuffled_in_a_batch,
    zips.unmatched_files,
    python_seeds.slices_shuffled_apart,
    interpolation.stored_fractions,
    sources.float64_elements,
    sources.small_files,
)
# These read a few examples, from a source that may never answer.
_OF_THE_DATA = (
    mixing.unmixed_dataset,
    augmentation.unpaired_augmentation,
    interpolation.interpolated_labels,
    sources.oversized_images,
)
_OF_THE_TIME = (costs.slow_callbacks, costs.repeated_validation, costs.dense_embedding_update)
_MOST_SECONDS = 10
Rule = Callable[..., Iterable[Finding]]


@dataclass
class Examiner:
    """Applies the rules, and remembers just enough to see a fault that spans two datasets."""

    look_later: batches.Look | None = None  # without it, no training is watched while it runs
    _watching: batches.LabelWatch | None = None
    _watched: Callable[[], Any] = lambda: None  # a weak reference to its dataset
    _last_fitted: Callable[[], Any] = lambda: None  # a weak reference to a dataset
    _sides: list[splits.SplitSide] = field(default_factory=list)  # the latest that were read
    _orders: predictions.PredictionOrders = field(default_factory=predictions.PredictionOrders)
    _trained_files: Sequence[str] = ()  # of the latest training, if a Keras loader has picked them
    _guards: dict[str, Guard] = field(default_factory=dict)  # by the name of the rule

    def dataset(
        self,
        dataset: tf.data.Dataset,
        place: Place | None,
        trains: bool,
        recurs: bool = True,
        is_reread: bool = False,
    ) -> list[Finding]:
        """Examine a dataset that the script's own loop reads."""
        pipeline = Examined(_lifted(dataset), place, trains, recurs, is_reread)
        if trains:
            self._orders.forget()
        return self._of(pipeline) + ([] if trains else self._apply(self._orders.read_by_a_loop, pipeline))

    def inference(self, call: ModelCall) -> list[Finding]:
        """Examine a call of `predict` or `evaluate`."""
        x, predicts = call.arguments.get("x"), call.method == "predict"
        if not isinstance(x, tf.data.Dataset):
            return self._apply(predictions.shuffled_loader, x, call.place, call.caller) if predicts else []
        pipeline = Examined(_lifted(x), call.place, trains=False, model=call.model)
        return self._of(pipeline) + (
            self._apply(self._orders.predicted, pipeline, call.caller) if predicts else []
        )

    def training(
        self, model: Any, arguments: Mapping[str, Any], place: Place | None, again: bool = False
    ) -> list[Finding]:
        """Examine a `fit` with these arguments. The model may be None. `again` means that the call recurs."""
        x, held_out, found = arguments.get("x"), arguments.get("validation_data"), []
        batch, inputs, is_reread = getattr(x, "batch_size", None), None, epochs_of(arguments) > 1
        self._orders.forget()
        validated, given_at = None, script.line_giving_data(place)
        if isinstance(held_out, tf.data.Dataset):
            validated = Examined(_lifted(held_out), place, trains=False, model=model)
        if isinstance(x, tf.data.Dataset):
            is_reread, self._last_fitted = is_reread or (again and x is self._last_fitted()), weakref.ref(x)
            root, recurs = _lifted(x), again or is_reread
            # Epochs of a few steps each go on where the last one stopped.
            steps_in_all = (arguments.get("steps_per_epoch") or 0) * epochs_of(arguments)
            is_reread &= again or not 0 < steps_in_all <= root.length
            pipeline = Examined(
                root, place, True, recurs, is_reread, model, validated.root if validated else None
            )
            found, batch = self._of(pipeline), batch_size(pipeline.root)
            inputs = x.element_spec[0] if isinstance(x.element_spec, tuple) else x.element_spec
            if validated is not None:
                found += self._apply_in_time(
                    [overlap.of_datasets, validation.of_datasets], pipeline, validated
                )
            elif isinstance(held_out, tuple | list) and held_out:
                found += self._apply_in_time(
                    [overlap.of_dataset_and_arrays, validation.of_dataset_and_arrays], pipeline, held_out
                )
        elif kind_of(x) == "arrays":
            batch, inputs = FitInput(arguments).batch_size, x
            found = self._apply(sources.float64_data, x, place)
            found += self._apply(validation.of_arrays, model, arguments, place)
            found += (
                self._apply(python_seeds.shuffled_apart, x, arguments.get("y")) if losses_of(model) else []
            )
            found += self._apply(overlap.of_arrays, arguments, validated, place)
            found += self._apply(interpolation.fractional_masks, model, arguments.get("y"), given_at)
        elif flows.is_flow(x) and flows.is_flow(held_out):
            found = self._apply(validation.of_flows, model, x, held_out, place)
        if not isinstance(x, tf.data.Dataset) and isinstance(batch, int):
            found += self._apply(mixing.unmixed_arrays, model, arguments, batch, given_at)
        if not isinstance(x, tf.data.Dataset):
            found += self._apply(python_seeds.reseeding_loader, x)
            self._apply(self._watch, batches.of_loader, model, arguments, place)
        if not isinstance(x, tf.data.Dataset) and losses_of(model):
            found += self._apply(flows.unpaired_flows, x, given_at)
            found += self._apply(augmentation.unpaired_loader, model, x)
        found += self._of(validated) if validated else []
        if model is not None:
            found += self._apply(augmentation.unpaired_layer, model, arguments.get("y"), given_at)
        return found if model is None else [*found, *self._of_model(model, batch, inputs, place)]

    def finished_fit(self, call: ModelCall, spent: Seconds) -> list[Finding]:
        return [finding for rule in _OF_THE_TIME for finding in self._apply(rule, call, spent)]

    def _of(self, pipeline: Examined) -> list[Finding]:
        found = [finding for rule in _OF_THE_GRAPH for finding in self._apply(rule, pipeline)]
        # The epoch that shows a loop to be a training began unwatched, so the watch must last to the next.
        is_watched = self._watching is not None and pipeline.root.owner is self._watched()
        if pipeline.trains and not is_watched:
            self._watched = weakref.ref(pipeline.root.owner)
            self._apply(self._watch, batches.of_dataset, pipeline)
        found += self._apply(self._leaking_split, pipeline)
        found += self._apply(self._overlap_with_training, pipeline)
        has_zip = any(stage.kind is Kind.ZIP for stage in walk(pipeline.root))
        rules = [*[zips.misaligned_zip] * has_zip, *_OF_THE_DATA * pipeline.trains]
        return found + self._apply_in_time(rules, pipeline)

    def stop_watching(self) -> None:
        """Judge the labels that the latest training has been seen to get from Python."""
        watch, self._watching = self._watching, None
        if watch is not None:
            watch.stop()

    def _watch(self, make: Callable[..., batches.LabelWatch | None], *arguments: Any) -> Iterable[Finding]:
        self.stop_watching()
        if self.look_later is not None and (watch := make(*arguments)) is not None:
            watch.start(self.look_later)
            self._watching = watch
        return ()

    def _apply_in_time(self, rules: Sequence[Rule], *arguments: Any) -> list[Finding]:
        found: list[Finding] = []

        def look_at_data() -> None:
            for rule in rules:
                found.extend(self._apply(rule, *arguments))

        if rules:
            run_within(Budget(policy.deadline(_MOST_SECONDS)), look_at_data)
        return list(found)

    def _leaking_split(self, pipeline: Examined) -> Iterator[Finding]:
        yield from splits.leaking_split(pipeline, self._sides)
        sides = [side for side in splits.sides_of(pipeline) if not side.is_a_peek]
        self._sides = [*self._sides, *sides][-16:]

    def _overlap_with_training(self, pipeline: Examined) -> Iterator[Finding]:
        if pipeline.trains:
            self._trained_files = validation.loaded_files(pipeline)
        else:
            yield from validation.read_later(self._trained_files, pipeline)

    def _of_model(self, model: Any, batch: object, inputs: Any, place: Place | None) -> Iterator[Finding]:
        yield from self._apply(steps.unscaled_model_step, model)
        yield from self._apply(unused_results.unused_layer, model)
        yield from self._apply(python_draws.in_model, model)
        yield from self._apply(steps.eager_model, model, place)
        yield from self._apply(steps.off_multiples, model, batch if isinstance(batch, int) else None, place)
        yield from self._apply(steps.unused_gpus, model, place)
        yield from self._apply(steps.shrinking_model, model, inputs, place)

    def _apply(self, rule: Rule, *arguments: Any) -> list[Finding]:
        """Return the rule's findings. If it fails, or has nothing to read, only those are lost."""
        name = rule.__name__.strip("_").replace("_", "-")
        guard = Guard(f"looking for {name}", "Only that finding may be missing.")
        with self._guards.setdefault(name, guard), contextlib.suppress(Refusal, OutOfTime):
            return list(rule(*arguments))
        return []


def _lifted(dataset: tf.data.Dataset) -> Stage:
    selfcheck.require_supported()
    return outline(dataset)


def distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple({(found.code, found.file, found.line): found for found in findings}.values())

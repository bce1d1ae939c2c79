"""Find batches that hold few classes, because sorted data is shuffled too little or not at all."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Kind, Shuffle, Stage, Trait, walk
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings import labels
from tfspeed.diagnosis.findings.flows import is_flow
from tfspeed.diagnosis.findings.subject import Examined, compares_numbers, finding, is_reshuffle
from tfspeed.internals.keras.keras_models import all_layers
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_LEAST_PAIRS, _FARTHEST = 16, 16
# Fewer examples of the other labels could pair up by chance.
_LEAST_OF_OTHER_LABELS = 6


def _likeness(classes: Sequence[object], between: str) -> str | None:
    """Describe how much more alike the labels of pairs are than any two, if that is a great deal."""
    if len(classes) < 2 * _LEAST_PAIRS:
        return None
    counts = collections.Counter(classes)
    chance = sum((count / len(classes)) ** 2 for count in counts.values())
    alike = np.mean([first == second for first, second in zip(classes[::2], classes[1::2], strict=False)])
    if len(classes) - max(counts.values()) < _LEAST_OF_OTHER_LABELS or alike - chance <= (1 - chance) / 2:
        return None
    shares = f"{alike:.0%} of examples {between} share theirs, against {chance:.0%} by chance"
    return f"batches hold few labels: {shares}"


def _needs_its_order(model: Any) -> bool:
    """Return whether the model may be reading a time series, whose neighbours are alike in any case."""
    layers = () if model is None else all_layers(model)
    return compares_numbers(model) or any(getattr(layer, "stateful", False) for layer in layers)


def unmixed_dataset(pipeline: Examined) -> Iterator[Finding]:
    shuffles = [stage for stage in walk(pipeline.root) if stage.has(Trait.SHUFFLES) or is_reshuffle(stage)]
    if not pipeline.trains or _needs_its_order(pipeline.model):
        return
    if not all(isinstance(stage, Shuffle) for stage in shuffles):
        return
    match [stage for stage in shuffles if not batch_size(stage)]:
        case [shuffle] if len(shuffles) == 1:
            yield from _small_shuffle(pipeline, shuffle)
        case [] if (size := batch_size(pipeline.root) or 0) > 2:
            yield from _no_shuffle(pipeline, size, shuffles)


def _small_shuffle(pipeline: Examined, shuffle: Stage) -> Iterator[Finding]:
    held = shuffle.number("buffer_size")
    if held < 0 or 0 <= shuffle.length < 4 * held:
        return
    if cost := _likeness(labels.labels_of_pairs(pipeline.root, held), "one buffer apart"):
        yield finding(
            "small-shuffle",
            "wrong",
            pipeline.place_of(shuffle),
            f"the data is sorted by label, and shuffle({held}) holds only a small part of it",
            cost,
            f"Call {_whole_shuffle(shuffle)} while the examples are small (file names or indices), or "
            "shuffle them on disk, as tfspeed pack does.",
        )


def _no_shuffle(pipeline: Examined, size: int, of_batches: Sequence[Stage]) -> Iterator[Finding]:
    batch = next((stage for stage in walk(pipeline.root) if "batch_size" in stage.arguments), None)
    if batch is None or any(stage.kind is Kind.UNBATCH for stage in walk(pipeline.root)):
        return
    if cost := _likeness(labels.labels_of_pairs(pipeline.root, min(size // 2, _FARTHEST)), "in a batch"):
        maker = origins.library_call(batch.owner)
        yield finding(
            "unmixed-batches",
            "wrong",
            pipeline.place_of(of_batches[0] if of_batches else batch),
            "the data is sorted by label, and "
            + (
                "only whole batches are shuffled"
                if of_batches
                else "is never shuffled, whatever fit's shuffle says"
            ),
            cost,
            f"Pass shuffle=True to {maker}()."
            if "_dataset_from_" in maker
            else f"Call {_whole_shuffle(batch.inputs[0])} before batch(), while the examples are small.",
        )


def _whole_shuffle(stage: Stage) -> str:
    return f"shuffle({stage.length})" if stage.length > 0 else "shuffle() with the number of examples"


def unmixed_arrays(
    model: Any, arguments: Mapping[str, Any], size: int, place: Place | None
) -> Iterator[Finding]:
    """Report sorted arrays, or a sorted flow of an ImageDataGenerator, whose examples are not shuffled."""
    x, y = (cast(Any, arguments.get(name)) for name in ("x", "y"))
    cure = "Pass shuffle=True to fit()."
    is_shuffled = arguments.get("shuffle", True) not in (False, "batch")
    if is_flow(x):
        y, is_shuffled = getattr(x, "classes", getattr(x, "y", None)), x.shuffle
        cure = "Pass shuffle=True to the flow that is trained on."
    if is_shuffled or size <= 2 or _needs_its_order(model):
        return
    y = labels.first_target(y)
    rows = labels.positions_of_pairs(len(y), min(size // 2, _FARTHEST))
    if rows and (cost := _likeness(labels.classes_of(y[rows]), "in a batch")):
        cause = "the data is sorted by label, and its examples are not shuffled"
        yield finding("unmixed-batches", "wrong", origins.line_passing("shuffle", place), cause, cost, cure)

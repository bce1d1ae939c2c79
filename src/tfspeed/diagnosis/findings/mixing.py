"""Find batches that hold few classes, because sorted data is shuffled too little or not at all."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Kind, Shuffle, Stage, Trait, walk
from tfspeed.compiler.ir.stages import UNKNOWN_LENGTH
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings import labels
from tfspeed.diagnosis.findings.pairs.flows import is_flow
from tfspeed.diagnosis.findings.pairs.zips import examples_in
from tfspeed.diagnosis.findings.subject import (
    Examined,
    compares_numbers,
    finding,
    is_reshuffle,
    whole_shuffle,
)
from tfspeed.internals.keras.keras_models import all_layers
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_LEAST_PAIRS, _FARTHEST = 16, 16
# Fewer examples of the other labels could pair up by chance.
_LEAST_OF_OTHER_LABELS = 6
IN_A_BATCH, A_BUFFER_APART = "in a batch", "one buffer apart"
Wording = Callable[[str], Finding]  # is given the cost


def likeness(pairs: Sequence[object], between: str) -> str | None:
    """Describe how much more alike the labels of pairs are than any two, if that is a great deal."""
    counts = collections.Counter(pairs).values()
    if len(pairs) < 2 * _LEAST_PAIRS or len(pairs) - max(counts) < _LEAST_OF_OTHER_LABELS:
        return None
    chance = sum((count / len(pairs)) ** 2 for count in counts)
    alike = np.mean([first == second for first, second in zip(pairs[::2], pairs[1::2], strict=False)])
    if alike - chance <= (1 - chance) / 2:
        return None
    shares = f"{alike:.0%} of examples {between} share theirs, against {chance:.0%} by chance"
    return f"batches hold few labels: {shares}"


def distance_in_a_batch(size: int, examples: int = UNKNOWN_LENGTH) -> int:
    """Return how far apart the examples of a batch are compared, or 0 if no shuffle would mix it better."""
    return max(min(size // 2, _FARTHEST), size // 8) if size > 2 and not 0 <= examples <= size else 0


def needs_its_order(model: Any) -> bool:
    """Return whether the model may be reading a time series, whose neighbours are alike in any case."""
    layers = () if model is None else all_layers(model)
    return compares_numbers(model) or any(getattr(layer, "stateful", False) for layer in layers)


def unmixed_dataset(pipeline: Examined) -> Iterator[Finding]:
    stages = list(labels.of_examples(pipeline.root))
    shuffles = [stage for stage in stages if stage.has(Trait.SHUFFLES) or is_reshuffle(stage)]
    # A shuffle of one of several joined datasets does not mix it with the others.
    inner = {each for stage in stages if stage.kind is Kind.CONCATENATE for each in walk(stage)}
    shuffles = [stage for stage in shuffles if stage not in inner or not isinstance(stage, Shuffle)]
    if not pipeline.trains or needs_its_order(pipeline.model):
        return
    if not all(isinstance(stage, Shuffle) for stage in shuffles):
        return
    match [stage for stage in shuffles if not batch_size(stage)]:
        case [shuffle] if len(shuffles) == 1 or not any(stage.kind is Kind.UNBATCH for stage in stages):
            held = shuffle.number("buffer_size")
            is_small = held > 0 and not 0 <= shuffle.length < 4 * held
            if is_small and (cost := likeness(labels.labels_of_pairs(pipeline.root, held), A_BUFFER_APART)):
                yield shuffled_too_little(pipeline, shuffle)(cost)
        case [] if distance := distance_in_a_batch(
            batch_size(pipeline.root) or 0, examples_in(pipeline.root)
        ):
            batch = next((stage for stage in stages if "batch_size" in stage.arguments), None)
            if batch is None or any(stage.kind is Kind.UNBATCH for stage in stages):
                return
            if cost := likeness(labels.labels_of_pairs(pipeline.root, distance), IN_A_BATCH):
                yield never_shuffled(pipeline, batch, shuffles)(cost)


def shuffled_too_little(pipeline: Examined, shuffle: Stage) -> Wording:
    place = pipeline.place_of(shuffle)
    held = shuffle.number("buffer_size")
    cause = f"the data is sorted by label, and shuffle({held}) holds only a small part of it"
    cure = (
        f"Call `{whole_shuffle(shuffle)}` while the examples are small (file names or indices), or shuffle "
        "them on disk, as tfspeed pack does."
    )
    return lambda cost: finding("small-shuffle", "wrong", place, cause, cost, cure)


def never_shuffled(pipeline: Examined, batch: Stage, of_batches: Sequence[Stage]) -> Wording:
    place, maker = (
        pipeline.place_of(of_batches[0] if of_batches else batch),
        origins.library_call(batch.owner),
    )
    how = "only whole batches are shuffled" if of_batches else "nothing mixes it, whatever fit's shuffle says"
    cause = f"the data is sorted by label, and {how}"
    cure = f"Call `{whole_shuffle(batch.inputs[0])}` before batch(), while the examples are small."
    cure = f"Pass `shuffle=True` to {maker}()." if "_dataset_from_" in maker or "make_" in maker else cure
    return lambda cost: finding("unmixed-batches", "wrong", place, cause, cost, cure)


def unmixed_loader(place: Place | None, cost: str) -> Finding:
    cause = "this loader cuts its batches from data that is sorted by label, whatever fit's shuffle says"
    cure = "In each epoch, take its rows in a new order: `order = np.random.permutation(len(labels))`."
    return finding("unmixed-batches", "wrong", place, cause, cost, cure)


def unmixed_arrays(
    model: Any, arguments: Mapping[str, Any], size: int, place: Place | None
) -> Iterator[Finding]:
    """Report sorted arrays, or a sorted flow of an ImageDataGenerator, whose examples are not shuffled."""
    x, y = (cast(Any, arguments.get(name)) for name in ("x", "y"))
    cure = "Pass `shuffle=True` to fit()."
    is_shuffled = arguments.get("shuffle", True) not in (False, "batch")
    if is_flow(x):
        y, is_shuffled = getattr(x, "classes", getattr(x, "y", None)), x.shuffle
        cure = "Pass `shuffle=True` to the flow that is trained on."
    if is_shuffled or size <= 2 or needs_its_order(model):
        return
    y = labels.first_target(y)
    rows = (
        labels.positions_of_pairs(len(y), distance) if (distance := distance_in_a_batch(size, len(y))) else []
    )
    if rows and (cost := likeness(labels.classes_of(y[rows]), IN_A_BATCH)):
        cause = "the data is sorted by label, and its examples are not shuffled"
        yield finding("unmixed-batches", "wrong", origins.line_passing("shuffle", place), cause, cost, cure)

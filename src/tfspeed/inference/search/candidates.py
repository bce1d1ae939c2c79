"""What is tried on one model, and in which order. Nothing is timed here."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfspeed.inference.litert import flatbuffer
from tfspeed.inference.litert.convert import convert, export
from tfspeed.inference.search import recipes
from tfspeed.inference.search.fine_tuning import Lesson, fine_tune, lesson_for
from tfspeed.inference.search.recipes import Base
from tfspeed.inference.search.trials import ModelTrials
from tfspeed.inference.sources import as_source
from tfspeed.inference.surgery.channel_ranking import masks_by_cost
from tfspeed.inference.surgery.channels import Masks, NothingToPrune, narrowed
from tfspeed.inference.surgery.folding import folded
from tfspeed.inference.surgery.network import Network, NotAGraph, build, read
from tfspeed.inference.surgery.pruning import GradualPruning, is_kernel
from tfspeed.inference.surgery.quantization_aware import quantization_aware
from tfspeed.inference.surgery.refitting import refitted

# Shares of the original's work. Each list is bisected, so seven shares take three trainings.
_REFITTED_SHARES = (0.9, 0.8, 0.72, 0.65, 0.58, 0.5, 0.42, 0.35, 0.28, 0.2, 0.14)
_TRAINED_SHARES = (0.6, 0.42, 0.3, 0.21, 0.15, 0.1, 0.06)
_SPARSITIES = (0.5, 0.75, 0.875)
_LEAST_FOR_REFITTING = 450  # examples to search on: with fewer, a narrow model could fit by luck
_WORTH_THINNING = 1000  # weights
_PRUNING_RATE, _ROUNDING_RATE = 2e-3, 3e-4

_AWARE, _NARROWED, _SPARSE = "int8, quantization-aware", "narrowed", "sparse"


def search(trials: ModelTrials, base: Base) -> None:
    """`base` is the original, whose own file is a candidate already."""
    if trials.original.is_rounded:
        return
    recipes.smaller_weights(trials, base, with_float16=True)
    network = _network(trials)
    if network is not None:
        base, network = _folded(trials, base, network)
    has_room = trials.candidates[0].fits  # a worse model, among several, does not get better from here
    int8_fits = recipes.integers(trials, base, rescue=has_room)
    if network is None or not has_room:
        return

    lesson = None
    if (training := trials.parts.training) is not None:
        lesson = trials.guarded(
            "fine-tuning", lambda: lesson_for(trials.original, training, trials.settings.epochs)
        )
    else:
        trials.decline(f"{_AWARE}; {_SPARSE}", "no-training-data", "fine-tuning needs training data")
    if lesson is not None and int8_fits:
        trials.decline(_AWARE, "not-needed", "int8 fits the budget without it")
    elif lesson is not None:
        _aware(trials, base, lesson)

    narrow = trials.guarded(_NARROWED, lambda: _narrow(trials, base, network, lesson)) or []
    for each in narrow:
        is_best = each is narrow[-1]
        recipes.smaller_weights(trials, each)
        if not recipes.integers(trials, each, rescue=is_best and not int8_fits) and is_best and lesson:
            _aware(trials, each, lesson)
    if lesson is not None and trials.settings.goal != "size":
        trials.decline(_SPARSE, "no-speed", "zeros shrink only the download, so they are tried for size")
    elif lesson is not None:
        _thin(trials, narrow[-1] if narrow else base, lesson)


def _network(trials: ModelTrials) -> Network | None:
    try:
        if trials.original.is_keras:
            return read(trials.original.owner)
        reason = "a SavedModel has no layers to rewrite: give the .keras file"
    except NotAGraph as error:
        reason = str(error)
    trials.decline(f"{_NARROWED}; {_AWARE}; {_SPARSE}", "no-layers", reason)
    return None


def _folded(trials: ModelTrials, base: Base, network: Network) -> tuple[Base, Network]:
    name, after = "BatchNorm folded", folded(network)
    if len(after.steps) == len(network.steps):
        return base, network
    new = trials.guarded(name, lambda: recipes.base_of(trials, name, build(after), base))
    if new is not None and len(flatbuffer.kinds(new.content)) < len(flatbuffer.kinds(base.content)):
        trials.attempt(f"{new.label}float32", new.exported.source, lambda: new.content)
        return new, after
    if new is not None:
        trials.decline(name, "not-needed", "the converter has folded as much in every file")
    return base, after


def _aware(trials: ModelTrials, base: Base, lesson: Lesson) -> None:
    def make() -> None:
        model = fine_tune(
            quantization_aware(base.exported.source.owner), lesson, _ROUNDING_RATE, trials.budget
        )
        source = as_source(trials.original.name, model, trials.original.structure)
        exported = export(source, base.exported.shapes, trials.scratch)
        trials.add(base.label + _AWARE, source, convert(exported, "int8", trials.settings.io_dtype))

    trials.guarded(base.label + _AWARE, make)


def _float_that_fits(trials: ModelTrials, label: str, make: Callable[[], Any], like: Base) -> Base | None:
    def work() -> Base | None:
        base = recipes.base_of(trials, label, make(), like)
        return base if trials.add(f"{label}, float32", base.exported.source, base.content).fits else None

    return trials.guarded(label, work)


def _narrow(trials: ModelTrials, like: Base, network: Network, lesson: Lesson | None) -> list[Base]:
    """Those that were tried and fit, the narrowest last."""
    sample = trials.parts.calibration.x
    if lesson is None and len(trials.parts.search) < _LEAST_FOR_REFITTING:
        trials.decline(_NARROWED, "too-little-data", "it takes 1,000 held-out examples, or training data")
        return []
    try:
        wanted = _TRAINED_SHARES if lesson else _REFITTED_SHARES
        found = masks_by_cost(network, sample, wanted, by_size=trials.settings.goal == "size")
    except NothingToPrune as error:
        trials.decline(_NARROWED, "nothing-to-prune", str(error))
        return []
    # One bite can pass several shares, and the last of them names it best.
    shares = list({_signature(masks): share for share, masks in found.items()}.values())
    if not shares:
        trials.decline(_NARROWED, "nothing-to-prune", "its layers are too narrow to gain by it")

    def model_at(share: float) -> Any:
        model = build(refitted(network, narrowed(network, found[share]), found[share], sample))
        return fine_tune(model, lesson, _PRUNING_RATE, trials.budget) if lesson else model

    tried: dict[float, Base | None] = {}

    def misses(share: float) -> bool:
        if share not in tried:
            label = f"{_NARROWED} to {share:.0%}{', fine-tuned' if lesson else ''}"
            tried[share] = _float_that_fits(trials, label, functools.partial(model_at, share), like)
        return tried[share] is None

    fitting = bisect.bisect_left(shares, True, key=misses)
    if lesson is None and fitting > 1:
        misses(shares[fitting - 2])  # to fall back on, as the narrowest lies at the budget's edge
    return [base for _, base in sorted(tried.items(), reverse=True) if base is not None]


def _signature(masks: Masks) -> bytes:
    return np.concatenate(list(masks.values())).tobytes()


def _thin(trials: ModelTrials, base: Base, lesson: Lesson) -> None:
    start = base.exported.source.owner

    def model_at(sparsity: float) -> Any:
        model = build(read(start))
        model.trainable = True
        small = [
            layer.name
            for layer in model.layers
            if layer.weights and max(math.prod(w.shape) for w in layer.weights) < _WORTH_THINNING
        ]
        return fine_tune(model, lesson, _PRUNING_RATE, trials.budget, [GradualPruning(sparsity, skip=small)])

    if all(math.prod(weight.shape) < _WORTH_THINNING for weight in start.weights if is_kernel(weight)):
        trials.decline(base.label + _SPARSE, "nothing-to-prune", "its kernels are too small to gain by it")
        return
    for sparsity in _SPARSITIES:
        label = f"{base.label}{100 * sparsity:g}% {_SPARSE}"
        sparse = _float_that_fits(trials, label, functools.partial(model_at, sparsity), base)
        if sparse is None:
            return
        recipes.smaller_weights(trials, sparse)
        recipes.integers(trials, sparse, rescue=False)
        start = sparse.exported.source.owner

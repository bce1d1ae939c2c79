"""Decide which compressed files are made of one model, and in which order. Nothing is timed here."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfspeed.inference.litert import flatbuffer
from tfspeed.inference.litert.convert import convert
from tfspeed.inference.search.channel_ranking import masks_by_cost
from tfspeed.inference.search.fine_tuning import FineTuner
from tfspeed.inference.search.model_search import FloatModel, ModelSearch
from tfspeed.inference.search.quantization import try_dynamic_range, try_int8
from tfspeed.inference.surgery.channels import NothingToPrune, narrowed
from tfspeed.inference.surgery.folding import folded
from tfspeed.inference.surgery.network import Network, NotAGraph, build, read
from tfspeed.inference.surgery.pruning import GradualPruning, is_kernel
from tfspeed.inference.surgery.quantization_aware import quantization_aware
from tfspeed.inference.surgery.refitting import refitted

_LEAST_FOR_REFITTING = 450  # examples to search on: with fewer, a narrow model could fit by luck
_WORTH_SPARSITY = 1000  # weights
_PRUNING_RATE, _QUANTIZATION_RATE = 2e-3, 3e-4  # learning rates

_AWARE, _NARROWED, _SPARSE = "int8, quantization-aware", "narrowed", "sparse"


def add_candidates(search: ModelSearch, base: FloatModel) -> None:
    """Quantize the original, `base`, then prune it and quantize what that gives."""
    if search.model.source.is_quantization_aware:
        return
    search.try_file("float16", base, functools.partial(convert, base.exported, "float16"))
    try_dynamic_range(search, base)
    network = _read_network(search)
    if network is not None:
        base, network = _fold(search, base, network)
    original_fits = search.candidates[0].fits  # a worse model, among several, does not get better from here
    int8_fits = try_int8(search, base, recover=original_fits)
    if network is None or not original_fits:
        return

    tuner, epochs = None, search.settings.epochs
    if search.model.splits.training is not None:
        tuner = search.attempt("fine-tuning", lambda: FineTuner(search.model, epochs, search.budget))
    else:
        search.decline(f"{_AWARE}; {_SPARSE}", "no-training-data", "fine-tuning needs training data")
    if tuner and int8_fits:
        search.decline(_AWARE, "not-needed", "int8 fits the budget without it")
    elif tuner:
        _try_quantization_aware(search, base, tuner)

    narrow = search.attempt(_NARROWED, lambda: _narrow(search, network, tuner)) or []
    for each in narrow:
        is_narrowest = each is narrow[-1]
        try_dynamic_range(search, each)
        if not try_int8(search, each, recover=is_narrowest and not int8_fits) and is_narrowest and tuner:
            _try_quantization_aware(search, each, tuner)
    if tuner and search.settings.goal != "size":
        search.decline(_SPARSE, "no-speed", "zeros shrink only the download, so they are tried for size")
    elif tuner:
        _sparsify(search, narrow[-1] if narrow else base, tuner)


def _read_network(search: ModelSearch) -> Network | None:
    try:
        if search.model.source.is_keras:
            return read(search.model.source.runnable)
        reason = "a SavedModel has no layers to rewrite: give the .keras file"
    except NotAGraph as error:
        reason = str(error)
    search.decline(f"{_NARROWED}; {_AWARE}; {_SPARSE}", "no-layers", reason)
    return None


def _fold(search: ModelSearch, base: FloatModel, network: Network) -> tuple[FloatModel, Network]:
    """Fold BatchNorm. The result replaces `base` only if its file has fewer ops."""
    name, after = "BatchNorm folded", folded(network)
    if len(after.calls) == len(network.calls):
        return base, network
    new = search.attempt(name, lambda: search.float_model(name, build(after)))
    if new is not None and len(flatbuffer.op_types(new.content)) < len(flatbuffer.op_types(base.content)):
        search.try_file("float32", new, lambda: new.content)
        return new, after
    if new is not None:
        search.decline(name, "not-needed", "the converter has folded as much in every file")
    return base, after


def _try_quantization_aware(search: ModelSearch, base: FloatModel, tuner: FineTuner) -> None:
    def make() -> None:
        aware = quantization_aware(base.exported.source.runnable)
        exported = search.export(tuner.fit(aware, _QUANTIZATION_RATE))
        search.add(base.prefix + _AWARE, exported.source, convert(exported, "int8", search.settings.io_dtype))

    search.attempt(base.prefix + _AWARE, make)


def _try_pruned(search: ModelSearch, name: str, make: Callable[[], Any]) -> FloatModel | None:
    """Add the float32 file of the Keras model from `make`, and return that model if its file fits."""

    def work() -> FloatModel | None:
        pruned = search.float_model(name, make())
        return pruned if search.add(f"{name}, float32", pruned.exported.source, pruned.content).fits else None

    return search.attempt(name, work)


def _narrow(search: ModelSearch, network: Network, tuner: FineTuner | None) -> list[FloatModel]:
    """Bisect how many channels can be pruned, and return the models that fit, with the narrowest last."""
    sample, settings = search.model.splits.calibration.x, search.settings
    if tuner is None and len(search.model.splits.search) < _LEAST_FOR_REFITTING:
        search.decline(_NARROWED, "too-little-data", "it takes 1,000 held-out examples, or training data")
        return []
    try:
        wanted = settings.trained_shares if tuner else settings.refitted_shares
        masks = masks_by_cost(network, sample, wanted, by_size=settings.goal == "size")
    except NothingToPrune as error:
        search.decline(_NARROWED, "nothing-to-prune", str(error))
        return []
    # Several shares can come to the same masks, and the last of them names those best.
    shares = list({np.concatenate(list(masks[share].values())).tobytes(): share for share in masks}.values())
    if not shares:
        search.decline(_NARROWED, "nothing-to-prune", "its layers are too narrow to gain by it")

    def model_at(share: float) -> Any:
        model = build(refitted(network, narrowed(network, masks[share]), masks[share], sample))
        return tuner.fit(model, _PRUNING_RATE) if tuner else model

    tried: dict[float, FloatModel | None] = {}

    def misses(share: float) -> bool:
        if share not in tried:
            name = f"{_NARROWED} to {share:.0%}{', fine-tuned' if tuner else ''}"
            tried[share] = _try_pruned(search, name, functools.partial(model_at, share))
        return tried[share] is None

    fitting = bisect.bisect_left(shares, True, key=misses)
    if tuner is None and fitting > 1:
        misses(shares[fitting - 2])  # to fall back on, as the narrowest lies at the budget's edge
    return [pruned for _, pruned in sorted(tried.items(), reverse=True) if pruned is not None]


def _sparsify(search: ModelSearch, base: FloatModel, tuner: FineTuner) -> None:
    """Prune weights by magnitude to each sparsity in turn, from the last one's model, until one misses."""
    start = base.exported.source.runnable

    def model_at(sparsity: float) -> Any:
        model = build(read(start))
        model.trainable = True
        small = [
            layer.name
            for layer in model.layers
            if layer.weights and max(math.prod(w.shape) for w in layer.weights) < _WORTH_SPARSITY
        ]
        return tuner.fit(model, _PRUNING_RATE, GradualPruning(sparsity, skip=small))

    if all(math.prod(weight.shape) < _WORTH_SPARSITY for weight in start.weights if is_kernel(weight)):
        search.decline(base.prefix + _SPARSE, "nothing-to-prune", "its kernels are too small to gain by it")
        return
    for sparsity in search.settings.sparsities:
        name = f"{base.prefix}{100 * sparsity:g}% {_SPARSE}"
        if (sparse := _try_pruned(search, name, functools.partial(model_at, sparsity))) is None:
            return
        try_dynamic_range(search, sparse)
        try_int8(search, sparse, recover=False)
        start = sparse.exported.source.runnable

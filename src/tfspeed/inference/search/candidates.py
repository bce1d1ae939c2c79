"""Decide which compressed files are made of one model, and in which order. Nothing is timed here."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfspeed.inference.litert import flatbuffer, int8
from tfspeed.inference.litert.convert import convert
from tfspeed.inference.search.channel_ranking import masks_by_cost
from tfspeed.inference.search.fine_tuning import FineTuner
from tfspeed.inference.search.model_search import FloatModel, ModelSearch
from tfspeed.inference.surgery.channels import NothingToPrune, narrowed
from tfspeed.inference.surgery.folding import folded
from tfspeed.inference.surgery.network import Network, NotAGraph, build, read
from tfspeed.inference.surgery.pruning import GradualPruning, is_kernel
from tfspeed.inference.surgery.quantization_aware import quantization_aware
from tfspeed.inference.surgery.refitting import refitted
from tfspeed.refusal import Refusal

_CALIBRATION_EXAMPLES, _SENSITIVITY_EXAMPLES = 300, 128
_FEW_CHANNELS = 8
_WORTH_FOUR_BITS = 4096  # weights
_MOST_LAYERS_RETRIED = 8
_LEAST_FOR_REFITTING = 450  # examples to search on: with fewer, a narrow model could fit by luck
_WORTH_SPARSITY = 1000  # weights
_PRUNING_RATE, _QUANTIZATION_RATE = 2e-3, 3e-4  # learning rates

_AWARE, _NARROWED, _SPARSE = "int8, quantization-aware", "narrowed", "sparse"


def add_candidates(search: ModelSearch, base: FloatModel) -> None:
    """Quantize the original, `base`, then prune it and quantize what that gives."""
    if search.model.source.is_quantization_aware:
        return
    search.try_file("float16", base, functools.partial(convert, base.exported, "float16"))
    _try_dynamic_range(search, base)
    network = _read_network(search)
    if network is not None:
        base, network = _fold(search, base, network)
    original_fits = search.candidates[0].fits  # a worse model, among several, does not get better from here
    int8_fits = _try_int8(search, base, recover=original_fits)
    if network is None or not original_fits:
        return

    tuner, epochs = None, search.settings.epochs
    if search.model.splits.training is not None:
        tuner = search.attempt("fine-tuning", lambda: FineTuner(search.model, epochs, search.budget))
    else:
        search.decline(
            f"{_AWARE}; {_SPARSE}", "no-training-data", "fine-tuning needs training data (--train-data)"
        )
    if tuner and int8_fits:
        search.decline(_AWARE, "not-needed", "plain int8 is accurate enough")
    elif tuner:
        _try_quantization_aware(search, base, tuner)

    narrow = search.attempt(_NARROWED, lambda: _narrow(search, network, tuner)) or []
    for each in narrow:
        is_narrowest = each is narrow[-1]
        _try_dynamic_range(search, each)
        if not _try_int8(search, each, recover=is_narrowest and not int8_fits) and is_narrowest and tuner:
            _try_quantization_aware(search, each, tuner)
    if tuner and search.settings.goal != "size":
        search.decline(_SPARSE, "no-speed", "zeros buy no speed, so it is tried only with --goal size")
    elif tuner:
        _sparsify(search, narrow[-1] if narrow else base, tuner)


def _try_dynamic_range(search: ModelSearch, base: FloatModel) -> None:
    search.try_file("dynamic range", base, lambda: convert(base.exported, "int8"))


def _try_int8(search: ModelSearch, base: FloatModel, recover: bool) -> bool:
    """Add int8 files, and return whether a plain one fits. If none does, `recover` tries gentler ones."""
    model, settings = search.model, search.settings
    sample = model.splits.calibration[:_CALIBRATION_EXAMPLES].x
    calibration = search.attempt(
        f"{base.prefix}int8",
        lambda: int8.calibrate(base.content, sample, model.batch_size, model.input_ranges),
    )
    if calibration is None:
        return False

    def fits(recipe: str, ranges: int8.Ranges, in_float: list[str], four_bits: tuple[str, ...] = ()) -> bool:
        make = functools.partial(int8.quantize, base.content, ranges, in_float, settings.io_dtype, four_bits)
        return search.try_file(recipe, base, make, f"in float: {', '.join(in_float)}" if in_float else "")

    kernels, whole = int8.kernels(base.content), calibration.whole
    plain_fits = fits("int8", whole, [])
    # int8 kernels pad their input channels, so a convolution of grey or RGB pixels is slower than in float.
    stem = [layer for layer, kind, shape in kernels[:1] if kind == "CONV_2D" and shape[-1] < _FEW_CHANNELS]
    if stem and len(kernels) > 1:
        plain_fits |= fits("int8, first layer in float", whole, stem)
    if plain_fits:
        sizes = ((layer, math.prod(shape)) for layer, kind, shape in kernels if kind != "DEPTHWISE_CONV_2D")
        large = tuple(layer for layer, weights in sizes if weights >= _WORTH_FOUR_BITS)
        if large and (settings.goal == "size" or settings.max_size is not None):
            fits("int8, 4-bit weights", whole, [], large)
    elif recover:
        fits("int8, outliers clipped", calibration.clipped, [])
        name = "int8, sensitive layers in float"
        if found := search.attempt(base.prefix + name, lambda: _sensitive(search, base.content, whole)):
            fits(name, whole, found)
    return plain_fits


def _sensitive(search: ModelSearch, content: bytes, ranges: int8.Ranges) -> list[str]:
    """Return the fewest layers that must stay in float for int8 to fit, in the order in which they run."""
    layers, sample = int8.layers(content), search.model.splits.calibration[:_SENSITIVITY_EXAMPLES]
    exact = search.predict(content, sample)

    def error_of(layer: str) -> float:
        search.budget.check()
        only = int8.quantize(content, ranges, [other for other in layers if other != layer])
        try:
            pairs = zip(search.predict(only, sample), exact, strict=True)
        except Refusal:
            return np.inf
        return sum(np.mean(np.square(a.astype(float) - b)) / (b.astype(float).var() or 1) for a, b in pairs)

    @functools.cache
    def fits(in_float: tuple[str, ...]) -> bool:
        search.budget.check()
        try:
            file = int8.quantize(content, ranges, in_float, search.settings.io_dtype)
            return search.scorer.fits(search.drops(file))
        except Refusal:
            return False

    worst_first = tuple(sorted(layers, key=error_of, reverse=True))
    count = bisect.bisect_left(range(len(layers)), True, lo=1, key=lambda count: fits(worst_first[:count]))
    if count >= len(layers):
        raise Refusal("over-budget", "it is accurate enough only with every layer in float")
    # The last one is needed. Some of those before it may not be, now that it is in float.
    chosen = worst_first[:count]
    for layer in chosen[-2::-1][:_MOST_LAYERS_RETRIED]:
        if fits(without := tuple(other for other in chosen if other != layer)):
            chosen = without
    return [layer for layer in layers if layer in chosen]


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
        search.decline(name, "not-needed", "LiteRT's converter folds as much by itself")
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
        search.decline(_NARROWED, "too-little-data", "it needs 1,000 held-out examples, or training data")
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
        sizes = {layer.name: [math.prod(w.shape) for w in layer.weights] for layer in model.layers}
        small = [name for name, each in sizes.items() if each and max(each) < _WORTH_SPARSITY]
        return tuner.fit(model, _PRUNING_RATE, GradualPruning(sparsity, skip=small))

    if all(math.prod(weight.shape) < _WORTH_SPARSITY for weight in start.weights if is_kernel(weight)):
        search.decline(base.prefix + _SPARSE, "nothing-to-prune", "its kernels are too small to gain by it")
        return
    for sparsity in search.settings.sparsities:
        name = f"{base.prefix}{100 * sparsity:g}% {_SPARSE}"
        if (sparse := _try_pruned(search, name, functools.partial(model_at, sparsity))) is None:
            return
        _try_dynamic_range(search, sparse)
        _try_int8(search, sparse, recover=False)
        start = sparse.exported.source.runnable

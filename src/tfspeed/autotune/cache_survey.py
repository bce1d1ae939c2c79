"""Measure, on a few examples, what each possible cut of a map would hold and would save."""

import collections
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.op_costs import OpClock, costs_of_ops, seconds_of_ops
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis.caching import region
from tfspeed.compiler.analysis.caching.identity import identity, outlines
from tfspeed.compiler.analysis.file_names import distinct_files
from tfspeed.compiler.analysis.numerics.kernels import same_without_onednn
from tfspeed.compiler.analysis.target import Cut, Survey
from tfspeed.compiler.backend.lower import build
from tfspeed.compiler.ir import Function, Op, Stage, Value, edit
from tfspeed.compiler.ir.effects import calls_python
from tfspeed.compiler.ir.ops import SKIPPABLE
from tfspeed.compiler.ir.stages import mapped
from tfspeed.compiler.rewriting.cache_sites import Site
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets, selfcheck
from tfspeed.internals.data.datasets import Element
from tfspeed.plan.pipelines import PlannedCache
from tfspeed.runtime.cache import shared
from tfspeed.runtime.cache.storage import bytes_of

_EXAMPLES, _SECONDS = 16, 0.12
_MOST_CUTS, _MOST_REMEMBERED = 3, 64
_WINDOWS_IN_A_PICTURE = 5  # by their times, where none could be measured


@dataclass(frozen=True)
class _MeasuredCut:
    """Describes a cut by the `outlines` of its ops, so that it can be found in another dataset."""

    ops: frozenset[int]
    weighed: frozenset[int]  # the costly ops of its site, in the cut or not
    cut: Cut


@dataclass(frozen=True)
class _SingleReading:
    """Describes a dataset that got no cache because it is read only once."""

    work: frozenset[int]  # the outlines of its costly ops
    examples: frozenset[int]  # hashes of its first few
    allocator: weakref.ref[object]  # which tells it from other datasets


_measured: collections.deque[_MeasuredCut] = collections.deque(maxlen=_MOST_REMEMBERED)
_readings: collections.deque[_SingleReading] = collections.deque(maxlen=_MOST_REMEMBERED)


def survey(site: Site, prober: Prober, planned: Sequence[PlannedCache] = ()) -> Survey | None:
    """Return the sizes and costs of the site's cuts. Work that has a cache already is not measured again.

    A cut that a plan names keeps its time from there. Return None if no example could be read, or if nothing
    suggests that one will be read twice.
    """
    source, outline = site.chain.source, outlines(site.chain.function.ops)
    costly = frozenset(outline[op] for op in site.ops if region.is_costly(op))
    cuts, read_before = _kept_cuts(site, outline, costly), False
    if not cuts:
        examples = prober.sample(source, _EXAMPLES, _SECONDS)
        read_before = site.is_read_once and _was_read_before(costly, examples, prober)
        if not examples or (site.is_read_once and not read_before):
            return None
        if (measured := _measure(site, examples, planned, prober)) is None:
            return None
        cuts, ops = measured, site.chain.function.ops
        _measured.extend(_MeasuredCut(frozenset(outline[ops[n]] for n in c.ops), costly, c) for c in cuts)
    length, files = estimated_length(source, prober, once=True), distinct_files(site.chain.function, source)
    if files is not None and files < (length or math.inf):  # Pairs and draws name the same ones again.
        return Survey(cuts, files, True, read_before, (length or math.inf) - files)
    return Survey(cuts, length, source.length >= 0, read_before)


def forget() -> None:
    """Forget the datasets that have been surveyed, so that none bears on a later one."""
    _measured.clear()
    _readings.clear()


def _kept_cuts(site: Site, outline: dict[Op, int], costly: frozenset[int]) -> list[Cut]:
    """Return the cut that the process has a cache for, unless the site has costly work that is new."""
    function, kept = site.chain.function, shared.claims()
    for earlier in reversed(list(_measured) if kept else []):
        ops = {op for op in site.ops if outline[op] in earlier.ops}
        if ops and costly <= earlier.weighed and identity(region.body_of(function, ops)) in kept:
            return [replace(earlier.cut, ops=[n for n, op in enumerate(function.ops) if op in ops])]
    return []


def _was_read_before(work: frozenset[int], examples: Sequence[Element], prober: Prober) -> bool:
    """Note a dataset that is read once. Return whether another has done its work on any of its examples."""
    plain = (
        [part for part in example if part.dtype not in (tf.variant, tf.resource)] for example in examples
    )
    hashes = frozenset(hash(tuple(tf.io.serialize_tensor(p).numpy() for p in parts)) for parts in plain)
    others = [other for other in list(_readings) if other.allocator() is not prober.allocator]
    _readings.append(_SingleReading(work, hashes, weakref.ref(prober.allocator)))
    return any(other.work == work and other.examples & hashes for other in others)


def _measure(
    site: Site, examples: Sequence[Element], planned: Sequence[PlannedCache], prober: Prober
) -> list[Cut] | None:
    function = site.chain.function
    if (measured := _sizes_and_seconds(site, examples)) is None:
        return None
    sizes, by_op = measured

    def kept_bytes(cut: frozenset[Op]) -> float:
        return sum(sizes[value] for value in region.body_of(function, cut).results)

    # A cut is of interest only if every later one, which saves more work, holds more.
    useful: list[frozenset[Op]] = []
    for cut in reversed(list(region.cuts(function, site.ops, sizes))):
        if not useful or kept_bytes(cut) < 0.8 * kept_bytes(useful[-1]):
            useful.append(cut)
    positions = {op: position for position, op in enumerate(function.ops)}
    names = {cut: region.last_costly(sorted(cut, key=positions.__getitem__)) for cut in useful}
    if named := [(cut, each) for cut in useful for each in planned if each.up_to == names[cut]]:
        cut, each = min(named, key=lambda pair: abs(kept_bytes(pair[0]) - pair[1].example_bytes))
        seconds, fills = {cut: each.example_seconds}, {}
    else:
        pictures = {op for op in site.ops if SKIPPABLE in op.attrs}
        whole = sum(by_op.get(op.done, 0) for op in pictures)
        windows = whole and (_seconds_of_windows(site, prober) or whole / _WINDOWS_IN_A_PICTURE)
        fills = {cut: whole - windows for cut in useful if pictures <= cut}
        seconds = {
            cut: sum(by_op.get(op.done, 0) for op in cut) - fills.get(cut, 0) for cut in useful[:_MOST_CUTS]
        }
    return [
        Cut(
            sorted(positions[op] for op in cut),
            kept_bytes(cut),
            seconds[cut],
            sum(sizes[op.outputs[0]] for op in cut if op.type == "ReadFile"),
            fills.get(cut, 0),
        )
        for cut in seconds
    ]


def _seconds_of_windows(site: Site, prober: Prober) -> float:
    """Return how long the site's maps, as written, decode windows of JPEGs for one example."""

    def decoders(ops: Iterable[Op]) -> set[object]:
        return {op.done for op in ops if op.type == "DecodeAndCropJpeg"}

    own = decoders(op for stage in site.chain.stages for op in stage.all_ops())
    last = next(stage for stage in reversed(site.chain.stages) if decoders(stage.all_ops()))
    function = last.functions["f"]
    ends = [op for op in function.ops if decoders(Function((), (op,), ()).all_ops())]
    needed = edit.ancestry(function.ops, ends)
    ops, results = (
        tuple(op for op in function.ops if op in needed),
        tuple(v for op in ends for v in op.outputs),
    )
    stage = mapped(last.source, Function(function.arguments, ops, results), None)
    costs = costs_of_ops(stage.with_arguments(force_synchronous=True), prober, _SECONDS, _EXAMPLES)
    return sum(seconds for op, seconds in costs.items() if op.done in own)


def _sizes_and_seconds(
    site: Site, examples: Sequence[Element]
) -> tuple[dict[Value, float], dict[object, float]] | None:
    """Run the site's ops, and none with an effect. Return each value's mean bytes, and seconds by `done`."""
    function, source = site.chain.function, site.chain.source
    values = [v for op in site.ops for v in op.outputs if v.dtype not in (tf.variant, tf.resource)]
    varying = [value for value in values if value.nbytes is None]
    unordered = [replace(op, after=frozenset()) for op in function.ops]
    wanted = {op.done for op in edit.ancestry(unordered, values=values)}
    work = Function(function.arguments, tuple(op for op in function.ops if op.done in wanted), ())
    timed = (clock := OpClock()).timed(work)
    ops, results = edit.spliced(
        lambda *tensors: [tf.stack([tf.constant(0, tf.int64), *map(bytes_of, tensors)])], varying
    )
    stage = mapped(source, Function(function.arguments, (*timed.ops, *ops), results), None)
    # Optimizing the function would take longer than running it.
    is_plain = all(same_without_onednn(op) and not (op.device or calls_python(op)) for op in work.all_ops())
    is_direct = is_plain and not work.captures and selfcheck.has_direct_calls()
    try:
        rows = _run(replace(stage, direct=is_direct), examples)
    finally:
        laps = clock.laps()
    if not rows:
        return None
    sizes: dict[Value, float] = {value: value.nbytes for value in values if value.nbytes is not None}
    sizes.update(zip(varying, np.mean([row.numpy()[1:] for [row] in rows], axis=0).tolist(), strict=True))
    inner = {op.done: seconds for op, seconds in seconds_of_ops(mapped(source, work, None), laps).items()}
    whole = (Function((), (op,), ()) for op in site.ops)
    return sizes, {each.ops[0].done: sum(inner.get(op.done, 0) for op in each.all_ops()) for each in whole}


def _run(stage: Stage, examples: Sequence[Element]) -> list[Element]:
    """Return a map's results for as many of the examples as there is time for."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    dataset = build(
        stage.with_arguments(force_synchronous=True), [datasets.of_elements(examples, stage.source.spec)]
    )
    iterator = datasets.flat_iterator(dataset.ignore_errors().with_options(options))
    return list(Stopwatch(_SECONDS, warm_up=1).over(iterator))

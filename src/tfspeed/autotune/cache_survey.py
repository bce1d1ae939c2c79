"""Measure, on a few examples, what each possible cut of a map would hold and would save."""

import collections
import statistics
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis.caching import region
from tfspeed.compiler.analysis.caching.identity import identity, outlines
from tfspeed.compiler.analysis.target import Cut, Survey
from tfspeed.compiler.backend.lower import build
from tfspeed.compiler.ir import Function, Op, Stage, Value, edit
from tfspeed.compiler.ir.stages import mapped
from tfspeed.compiler.rewriting.cache_sites import Site
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.plan.pipelines import PlannedCache
from tfspeed.runtime.cache import shared
from tfspeed.runtime.cache.storage import bytes_of

_EXAMPLES, _TIMED_EXAMPLES, _SECONDS = 16, 6, 0.12
_MOST_CUTS, _MOST_REMEMBERED = 3, 64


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

    Nor is a cut timed that a plan names. Return None if no example could be read, or if nothing suggests that
    one will be read twice.
    """
    source, outline = site.chain.source, outlines(site.chain.function.ops)
    costly = frozenset(outline[op] for op in site.ops if region.is_costly(op))
    cuts, read_before = _kept_cuts(site, outline, costly), False
    if not cuts:
        examples = prober.sample(source, _EXAMPLES, _SECONDS)
        read_before = site.is_read_once and _was_read_before(costly, examples, prober)
        if not examples or (site.is_read_once and not read_before):
            return None
        if (measured := _measure(site, examples, planned)) is None:
            return None
        cuts, ops = measured, site.chain.function.ops
        _measured.extend(_MeasuredCut(frozenset(outline[ops[n]] for n in c.ops), costly, c) for c in cuts)
    return Survey(cuts, estimated_length(source, prober, once=True), source.length >= 0, read_before)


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


def _measure(site: Site, examples: Sequence[Element], planned: Sequence[PlannedCache]) -> list[Cut] | None:
    function, source = site.chain.function, site.chain.source
    values = [v for op in site.ops for v in op.outputs if v.dtype not in (tf.variant, tf.resource)]
    if not (sizes := _mean_sizes(function, values, source, examples)):
        return None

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
        seconds = {cut: each.example_seconds}
    else:
        seconds = {cut: _seconds(function, cut, source, examples) for cut in useful[:_MOST_CUTS]}
    # A cut does no more work than one that contains it, whatever a busy machine made it seem to.
    return [
        Cut(
            sorted(positions[op] for op in cut),
            kept_bytes(cut),
            min(s for c, s in seconds.items() if cut <= c),
            sum(sizes[op.outputs[0]] for op in cut if op.type == "ReadFile"),
        )
        for cut in seconds
    ]


def _run(function: Function, source: Stage, examples: Sequence[Element]) -> tuple[list[Element], list[float]]:
    """Return the function's results for as many examples as there is time for, and the seconds of each."""
    stage = mapped(source, edit.pruned(function), None).with_arguments(force_synchronous=True)
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    dataset = build(stage, [datasets.of_elements(examples, source.spec)])
    iterator = datasets.flat_iterator(dataset.ignore_errors().with_options(options))
    stopwatch = Stopwatch(_SECONDS, warm_up=1)
    return list(stopwatch.over(iterator)), stopwatch.laps


def _needed(
    function: Function, values: Sequence[Value], more: Sequence[Op], results: Sequence[Value]
) -> Function:
    """Return a function of only the ops that `values` need, so that nothing with an effect runs."""
    wanted = edit.ancestry([replace(op, after=frozenset()) for op in function.ops], values=values)
    done = {op.done for op in wanted}
    ops = (op for op in function.ops if op.done in done)
    return Function(function.arguments, (*ops, *more), tuple(results))


def _mean_sizes(
    function: Function, values: Sequence[Value], source: Stage, examples: Sequence[Element]
) -> dict[Value, float]:
    varying = [value for value in values if value.nbytes is None]
    sizes: dict[Value, float] = {value: value.nbytes for value in values if value.nbytes is not None}
    if not varying:
        return sizes
    ops, results = edit.spliced(lambda *tensors: [tf.stack([bytes_of(t) for t in tensors])], varying)
    rows, _ = _run(_needed(function, varying, ops, results), source, examples)
    if not rows:
        return {}
    means = tf.reduce_mean(tf.cast(tf.stack([row for [row] in rows]), tf.float64), axis=0).numpy().tolist()
    return sizes | dict(zip(varying, means, strict=True))


def _seconds(function: Function, cut: frozenset[Op], source: Stage, examples: Sequence[Element]) -> float:
    results = region.body_of(function, cut).results
    _, seconds = _run(_needed(function, results, (), results), source, examples[:_TIMED_EXAMPLES])
    # The first call also builds the function, and the job beside it may hold up any other.
    return statistics.median_low(seconds[1:] or seconds or [0.0])

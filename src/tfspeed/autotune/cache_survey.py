"""Measure, on a few examples, what each possible cut of a map would hold and would save."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis.caching import region
from tfspeed.compiler.analysis.target import Cut, Survey
from tfspeed.compiler.backend.lower import build
from tfspeed.compiler.ir import Function, Op, Stage, Value, edit
from tfspeed.compiler.ir.stages import mapped
from tfspeed.compiler.rewriting.cache_sites import Site
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.runtime.cache.storage import bytes_of

_EXAMPLES, _SECONDS = 24, 0.12
_MOST_CUTS = 3


def survey(site: Site, prober: Prober) -> Survey | None:
    """Return the sizes and costs of the site's cuts, or None if no example could be read."""
    function, source = site.chain.function, site.chain.source
    if not (examples := prober.sample(source, _EXAMPLES, _SECONDS)):
        return None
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
    seconds = {cut: _seconds(function, cut, source, examples) for cut in useful[:_MOST_CUTS]}
    # A cut does no more work than one that contains it, whatever a busy machine made it seem to.
    cuts = [
        Cut(
            sorted(positions[op] for op in cut),
            kept_bytes(cut),
            min(s for c, s in seconds.items() if cut <= c),
            sum(sizes[op.outputs[0]] for op in cut if op.type == "ReadFile"),
        )
        for cut in seconds
    ]
    return Survey(cuts, estimated_length(source, prober, once=True), source.length >= 0)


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
    _, seconds = _run(_needed(function, results, (), results), source, examples)
    # The first call also builds the function.
    return statistics.fmean(seconds[1:] or seconds or [0.0])

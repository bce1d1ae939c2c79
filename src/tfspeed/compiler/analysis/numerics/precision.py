"""Follow the ranges and tolerances of a pipeline's floats, from its sources to its reader."""

import functools
from collections.abc import Sequence

from tfspeed.compiler.analysis.numerics.kernels import same_anywhere
from tfspeed.compiler.analysis.numerics.ranges import Interval, Ranges, full_range, of_array, union
from tfspeed.compiler.analysis.numerics.tolerances import EXACT, Tolerance, Tolerances, output_tolerance
from tfspeed.compiler.ir import Filter, Function, Kind, Map, Op, PaddedBatch, Source, Stage, Trait, walk
from tfspeed.compiler.ir.families import NORMAL_DRAWS
from tfspeed.compiler.ir.ops import memoized
from tfspeed.internals.data import datasets


class Precision:
    """Tells how much rounding each float of a pipeline tolerates. It does the work when first asked."""

    def __init__(self, root: Stage) -> None:
        self._root = root

    def of(self, function: Function, source: Stage, end: Stage) -> Tolerances:
        """Return the tolerances in a function from the elements of `source` to those of `end`."""
        return Tolerances(function, ranges_in(function, source), self._needed[end])

    @functools.cached_property
    def _needed(self) -> dict[Stage, Sequence[Tolerance]]:
        parts = zip(datasets.flat_specs(self._root.spec), ranges_of(self._root), strict=True)
        needed: dict[Stage, Sequence[Tolerance]] = {
            self._root: [output_tolerance(p.dtype, r) for p, r in parts]
        }
        for stage in walk(self._root):
            needed.update(zip(stage.inputs, _of_inputs(stage, needed[stage]), strict=True))
        return needed


def inexact_ops(root: Stage, compiled: bool) -> set[Op]:
    """Return the ops that a rewrite may round in another way or, if it is `compiled` by XLA, regroup."""
    precision, found = Precision(root), set[Op]()
    for stage in walk(root):
        if isinstance(stage, Map | Filter):
            tolerances = precision.of(stage.function, stage.source, stage)
            for op in stage.function.all_ops():
                varies = op.type in NORMAL_DRAWS or not same_anywhere(op, tolerances.ranges)
                regrouped = compiled and op.outputs and tolerances.allow_regrouping(op)
                if regrouped or (varies and tolerances.allow(op, no_subnormals=True)):
                    found.add(op)
    return found


def ranges_in(function: Function, source: Stage) -> Ranges:
    return _ranges(function, ranges_of(source))


@memoized
def _ranges(function: Function, arguments: tuple[Interval, ...]) -> Ranges:
    return Ranges(function, arguments)


@memoized
def ranges_of(stage: Stage) -> tuple[Interval, ...]:
    """Return the range of each part of the stage's elements."""
    # From the sources on, so that a long pipeline needs no deep recursion.
    return [_own_ranges(earlier) for earlier in reversed(list(walk(stage)))][-1]


@memoized
def _own_ranges(stage: Stage) -> tuple[Interval, ...]:
    return tuple(_from_inputs(stage))


def _from_inputs(stage: Stage) -> Sequence[Interval]:
    parts = datasets.flat_specs(stage.spec)
    if isinstance(stage, Map) and not stage.function.compiled:
        return _ranges(stage.function, _own_ranges(stage.source)).results
    given = [_own_ranges(source) for source in _data_inputs(stage)]
    if isinstance(stage, PaddedBatch):
        given.append(tuple(of_array(t, t.dtype) for t in stage.arguments["padding_values"]))
    if given and stage.kind is Kind.ZIP:
        return [numbers for each in given for numbers in each]
    if given and (stage.has(Trait.KEEPS_VALUES) or isinstance(stage, Filter)):
        return list(map(union, zip(*given, strict=True)))
    arrays = datasets.source_tensors(stage.owner) if isinstance(stage, Source) else ()
    if stage.kind in (Kind.SLICES, Kind.TENSOR) and len(arrays) == len(parts):
        # The range of an integer's type tells enough.
        return [of_array(a, a.dtype) if a.dtype.is_floating else full_range(a.dtype) for a in arrays]
    return [full_range(part.dtype) for part in parts]


def _of_inputs(stage: Stage, needed: Sequence[Tolerance]) -> list[Sequence[Tolerance]]:
    if isinstance(stage, Map | Filter) and not stage.function.compiled:
        own = Tolerances(stage.function, ranges_in(stage.function, stage.source), needed).arguments
        return [own if isinstance(stage, Map) else [a & b for a, b in zip(own, needed, strict=True)]]
    counts = [len(datasets.flat_specs(source.spec)) for source in stage.inputs]
    if stage.kind is Kind.ZIP:
        return [needed[sum(counts[:number]) :][:count] for number, count in enumerate(counts)]
    handed_on = _data_inputs(stage) if stage.has(Trait.KEEPS_VALUES) else ()
    return [needed if s in handed_on else [EXACT] * n for s, n in zip(stage.inputs, counts, strict=True)]


def _data_inputs(stage: Stage) -> Sequence[Stage]:
    # A mixture's first input only chooses among the others.
    return stage.inputs[stage.kind is Kind.DIRECTED_INTERLEAVE :]

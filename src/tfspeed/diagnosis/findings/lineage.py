"""Work out where each part of an element comes from: which source, which branch of a zip, and which draws."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tfspeed.compiler.ir import Function, Kind, Map, Op, Stage, Trait, Value, families
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, Effect, effect_of
from tfspeed.internals.data import datasets
from tfspeed.internals.graph import resources

_PROJECTIONS = families.names("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
_SLICES, _PADS = families.names("Slice StridedSlice"), families.names("Pad PadV2 MirrorPad")
# The first operand of each is a picture, and the others say where its pixels go.
_MOVING = _PROJECTIONS | _SLICES | _PADS | {"Roll", "CropAndResize", "DecodeAndCropJpeg", "ScaleAndTranslate"}
_BLENDING = families.names("ResizeBilinear ResizeBicubic ResizeArea ScaleAndTranslate")
# After these, numbers that stood for classes still do.
_KEEP_CLASSES = families.COPIES | _MOVING | families.names("Cast Round Floor Add AddV2 Sub Minimum Maximum")
_CHOOSING = families.names("Select SelectV2")


@dataclass(frozen=True)
class Displacement:
    """Describes a random flip, crop, shift or turn."""

    op: Op
    draws: frozenset[Hashable]


@dataclass(frozen=True)
class Lineage:
    """Says what a value is made of. The last four fields hold only what is true of all its pixels."""

    columns: frozenset[tuple[Stage, int]] = frozenset()  # of the stages that bring data in
    branches: frozenset[tuple[Stage, int]] = frozenset()  # of zips
    draws: frozenset[Hashable] = frozenset()  # ops, and keys that are equal where two ops draw alike
    is_known: bool = True  # False behind a loop that draws, which cannot be followed
    mirrors: frozenset[Op] = frozenset()
    displacements: frozenset[Displacement] = frozenset()
    blended_by: frozenset[Op] = frozenset()
    is_one_hot: bool = False  # of the numbers that were blended


def lineages(stage: Stage) -> list[Lineage]:
    """Return the lineage of each tensor of the stage's elements."""
    count = len(datasets.flat_specs(stage.spec))
    if isinstance(stage, Map):
        return _Follower().results(stage.function, lineages(stage.source))
    if stage.kind is Kind.ZIP:
        return [
            replace(part, branches=part.branches | {(stage, number)})
            for number, source in enumerate(stage.inputs)
            for part in lineages(source)
        ]
    if stage.has(Trait.KEEPS_VALUES | Trait.CACHES) or stage.kind is Kind.FILTER:
        # A mixture's first input only chooses among the others, and its first dataset stands for them all.
        parts = lineages(stage.inputs[stage.kind is Kind.DIRECTED_INTERLEAVE])
        if len(parts) == count:
            return parts
    return [Lineage(frozenset({(stage, number)})) for number in range(count)]


def _is_opaque(op: Op) -> bool:
    return op.type in families.LOOPS and bool(effect_of(op) & (Effect.RANDOM | DRAWS_IN_ORDER))


def _union(parts: Iterable[Lineage]) -> Lineage:
    whole = Lineage()
    for part in parts:
        whole = Lineage(
            whole.columns | part.columns,
            whole.branches | part.branches,
            whole.draws | part.draws,
            whole.is_known and part.is_known,
        )
    return whole


def _one_of(options: Sequence[Lineage], chooser: Lineage) -> Lineage:
    """Return the lineage of a value that is one of several, as `chooser` decides."""
    mirrors = [option.mirrors for option in options]
    moved = {each for option in options for each in option.displacements}
    if chooser.draws:
        flips = frozenset.union(*mirrors) - frozenset.intersection(*mirrors)
        moved.update(Displacement(op, chooser.draws) for op in flips)
    return replace(
        _union([*options, chooser]),
        mirrors=frozenset.intersection(*mirrors),
        displacements=frozenset(moved),
        blended_by=frozenset().union(*(option.blended_by for option in options)),
    )


@dataclass
class _Follower:
    """Follows the values of one map."""

    _uses: collections.Counter[int] = field(default_factory=collections.Counter)  # of each seed variable

    def results(self, function: Function, arguments: Sequence[Lineage]) -> list[Lineage]:
        known: dict[Value, Lineage] = dict(zip(function.arguments, arguments, strict=True))
        for op in function.ops:
            known.update(zip(op.outputs, self._outputs(op, known), strict=True))
        return [known.get(value, Lineage()) for value in function.results]

    def _outputs(self, op: Op, known: Mapping[Value, Lineage]) -> Sequence[Lineage]:
        operands = [known.get(value, Lineage()) for value in op.inputs]
        if op.type in families.SHAPE_QUERIES:
            return [Lineage()] * len(op.outputs)
        if op.type in families.CALLS and len(op.bodies[0].results) == len(op.outputs):
            return self.results(op.bodies[0], operands)
        if op.type in families.BRANCHES:
            options = zip(*(self.results(body, operands[1:]) for body in op.bodies), strict=True)
            return [_one_of(each, operands[0]) for each in options]
        if op.type in _CHOOSING and not operands[0].columns:
            return [_one_of(operands[1:], operands[0])]
        whole = _union(operands)
        whole = replace(
            whole,
            draws=whole.draws | self._draws(op, whole.draws),
            is_known=whole.is_known and not _is_opaque(op),
        )
        return [_with_geometry(whole, op, operands)] * len(op.outputs)

    def _draws(self, op: Op, drawn: frozenset[Hashable]) -> set[Hashable]:
        if op.type in families.DRAWS:
            seeds = op.attr("seed"), op.attr("seed2")
            return {op, seeds} if any(seeds) else {op}
        if op.type.startswith("Stateless") and op.type not in families.CONTROL_FLOW:
            # Equal seeds cannot be told from others, so only the lack of any such draw is seen.
            return set() if drawn else {"stateless"}
        handle = op.inputs[0].captured if op.inputs else None
        is_generator = op.type == "RngReadAndSkip" or op.type.startswith("Stateful")
        if handle is None or not op.outputs or not (is_generator or effect_of(op) & Effect.SEED_STATE):
            return set()
        # Twin layers draw alike. One layer that is called twice does not, since each call moves its seed on.
        self._uses[id(handle)] += 1
        seed = np.ravel(resources.read_variable(handle))[-1 if is_generator else 0]
        return {op, ("variable", int(seed), self._uses[id(handle)])}


def _with_geometry(whole: Lineage, op: Op, operands: Sequence[Lineage]) -> Lineage:
    """Return `whole` with what has happened to the pixels of the op's result."""
    pairs = list(zip(op.inputs, operands, strict=True))[op.type in _CHOOSING :]
    pictures = [part for value, part in pairs if part.columns and value.shape.rank not in (0, 1)]
    if op.type in _MOVING:
        pictures = list(operands[:1]) if pictures or op.type == "DecodeAndCropJpeg" else []
    if not pictures or not pictures[0].columns:
        return whole
    mirrors = frozenset.intersection(*(each.mirrors for each in pictures))
    moved = frozenset.intersection(*(each.displacements for each in pictures))
    blended = frozenset.intersection(*(each.blended_by for each in pictures))
    drawn = frozenset().union(*(part.draws for part in operands[_steering(op)]))
    if op.type in _PADS and any(each.draws & drawn for each in moved):  # a cut that is put back in its place
        moved = frozenset(each for each in moved if not each.draws & drawn)
    elif "Conv" in op.type:  # a blur, which uses up the margin that was made for it
        moved = frozenset(each for each in moved if each.op.type not in _PADS)
    elif op.type in _MOVING and drawn:
        moved |= {Displacement(op, drawn)}
    elif op.type == "AddV2" and whole.draws and len(pictures) == 2:  # as tf.image flips a batch
        moved |= {Displacement(each, whole.draws) for each in pictures[0].mirrors ^ pictures[1].mirrors}
    mirrors |= {op} if _mirrors(op) else set()
    if _blends(op) or op.type not in _KEEP_CLASSES:
        blended = frozenset({op} if _blends(op) else ())
    is_one_hot = not _blends(op) and (op.type == "OneHot" or all(each.is_one_hot for each in pictures))
    return replace(whole, mirrors=mirrors, displacements=moved, blended_by=blended, is_one_hot=is_one_hot)


def _steering(op: Op) -> slice:
    """Return the positions of the operands that say where pixels go, as against channels or sizes."""
    picture, result = op.inputs[0].shape, op.outputs[0].shape
    if op.type == "ScaleAndTranslate":
        return slice(3, 4)
    if op.type == "Roll" and (axes := op.inputs[2].constant) is not None and (picture.rank or 0) > 2:
        return slice(0) if (axes % picture.rank == picture.rank - 1).all() else slice(1, None)
    keeps_sides = (picture.rank or 0) > 2 and picture[:-1].is_fully_defined() and result.rank is not None
    is_of_channels = keeps_sides and result[: picture.rank - 1] == picture[:-1]
    return slice(0) if op.type in _SLICES and is_of_channels else slice(1, None)


def _mirrors(op: Op) -> bool:
    """Return whether the op reverses or swaps axes other than the last, which holds the channels."""
    rank = op.inputs[0].shape.rank
    if op.type == "Transpose" and (order := op.inputs[1].constant) is not None:
        return order.tolist() in ([1, 0, 2], [0, 2, 1, 3])
    if op.type == "ReverseV2" and (axes := op.inputs[1].constant) is not None:
        return rank is None or rank == 2 or any(axis % rank != rank - 1 for axis in axes.flat)
    if op.type == "StridedSlice" and (strides := op.inputs[3].constant) is not None:
        reaches_channels = rank != 2 and (len(strides) == rank or op.attr("ellipsis_mask"))
        return bool((strides[: -1 if reaches_channels else None] < 0).any())
    return False


def _blends(op: Op) -> bool:
    if op.type in _PROJECTIONS | {"CropAndResize"}:
        return "bilinear" in str(op.attr("interpolation", op.attr("method", "bilinear"))).lower()
    return op.type in _BLENDING

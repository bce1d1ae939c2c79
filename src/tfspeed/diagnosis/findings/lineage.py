"""Work out where each part of an element comes from: which source, which branch of a zip, and which draws."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import keras
import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.generators import generator_of
from tfspeed.compiler.ir import Function, Kind, Map, Op, Stage, Trait, Value, families, place_of_op
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, Effect, effect_of
from tfspeed.compiler.ir.ops import memoized
from tfspeed.diagnosis import live_objects
from tfspeed.diagnosis.findings import python_moves, script
from tfspeed.internals.data import datasets
from tfspeed.internals.frameworks import seed_generators
from tfspeed.internals.graph import python_calls, resources
from tfspeed.place import Place

_PROJECTIONS = families.names("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
_SLICES, _PADS = families.names("Slice StridedSlice"), families.names("Pad PadV2 MirrorPad")
# The first operand of each is a picture, and the others say where its pixels go.
_MOVING = _PROJECTIONS | _SLICES | _PADS | {"Roll", "CropAndResize", "DecodeAndCropJpeg", "ScaleAndTranslate"}
_BLENDING = families.names("ResizeBilinear ResizeBicubic ResizeArea ScaleAndTranslate")
# After these, numbers that stood for classes still do.
_KEEP_CLASSES = families.COPIES | _MOVING | families.names("Cast Round Floor Add AddV2 Sub Minimum Maximum")
_CHOOSING = families.names("Select SelectV2")
MOVING_LAYERS = ("RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation", "RandomShear")
_HOW_FAR = [
    "mode",
    "factor",
    "x_upper",
    "y_upper",
    "height_lower",
    "height_upper",
    "width_lower",
    "width_upper",
]
_LARGEST_SEED = 8  # in numbers, and so of any constant that tells one seed from another


@dataclass(frozen=True)
class Displacement:
    """Describes a random flip, crop, shift or turn."""

    op: Op
    draws: frozenset[Hashable]
    written_at: Place | None = None  # if it is made inside the op's Python code

    @property
    def place(self) -> Place | None:
        return self.written_at or place_of_op(self.op)

    @property
    def axes(self) -> tuple[int, ...] | None:
        """The rank of a flipped picture, and then the axes of the flip, if those are known."""
        if self.op.type != "ReverseV2":
            return None
        rank, axes = self.op.inputs[0].shape.rank, self.op.inputs[-1].constant
        is_known = rank and axes is not None
        return (rank, *sorted(int(axis) % rank for axis in np.ravel(axes))) if is_known else None  # type: ignore[arg-type]


@dataclass(frozen=True)
class Lineage:
    """Says what a value is made of. The last four fields hold only what is true of all its pixels."""

    columns: frozenset[tuple[Stage, int]] = frozenset()  # of the stages that bring data in
    branches: frozenset[tuple[Stage, int]] = frozenset()  # of zips
    draws: frozenset[Hashable] = frozenset()  # ops, and keys that are equal where two ops draw alike
    seeded_by: frozenset[Hashable] = frozenset()  # the draws that have made the seeds of stateless ones
    is_known: bool = True  # False behind a loop that draws, which cannot be followed
    # Is equal for values that are worked out in one way. All data counts as equal, since it may be.
    formula: int = field(default=0, compare=False)
    mirrors: frozenset[Op] = frozenset()
    displacements: frozenset[Displacement] = frozenset()
    blended_by: frozenset[Op] = frozenset()
    is_one_hot: bool = False  # of the numbers that were blended


def lineages(stage: Stage) -> list[Lineage]:
    """Return the lineage of each tensor of the stage's elements."""
    count = len(datasets.flat_specs(stage.spec))
    if isinstance(stage, Map):
        return _Follower(_settings_of_twins(stage.function)).results(stage.function, lineages(stage.source))
    if stage.kind is Kind.ZIP:
        return [
            replace(part, branches=part.branches | {(stage, number)})
            for number, source in enumerate(stage.inputs)
            for part in lineages(source)
        ]
    if stage.has(Trait.KEEPS_VALUES | Trait.CACHES) or stage.kind is Kind.FILTER:
        # A mixture's first input only chooses among the others.
        sources = [lineages(source) for source in stage.inputs[stage.kind is Kind.DIRECTED_INTERLEAVE :]]
        if all(len(parts) == count for parts in sources):
            return [_mixed(options, stage) for options in zip(*sources, strict=True)]
    parts = [Lineage(frozenset({(stage, number)})) for number in range(count)]
    generator = generator_of(stage)
    for op in generator.functions["init_func"][0].ops if generator else ():
        if op.type in families.PYTHON:
            return _after_python(parts, op, python_calls.generator_of(op.attr("token")))
    return parts


def _after_python(parts: list[Lineage], op: Op, function: object) -> list[Lineage]:
    """Add the draws and the moves that the source of a Python call or a generator shows."""
    results = python_moves.results_of(script.written(function, place_of_op(op)))
    if len(results) != len(parts):
        return parts
    moves = ({Displacement(op, move.draws, move.place) for move in made.moves} for made in results)
    return [
        replace(part, draws=part.draws | made.draws, displacements=part.displacements | moved)
        for part, made, moved in zip(parts, results, moves, strict=True)
    ]


@memoized
def _settings_of_twins(function: Function) -> dict[int, str]:
    """Return how far each of Keras's layers moves a picture, by its seed's handle, if two share a seed."""
    handles = [handle for handle in function.captures if resources.is_seed_variable(handle)]
    if len({int(resources.read_variable(handle)[0]) for handle in handles}) == len(handles):
        return {}
    layers = live_objects.instances(*(getattr(keras.layers, name) for name in MOVING_LAYERS))
    return {
        id(getattr(held.state.value, "handle", None)): repr([vars(layer).get(name) for name in _HOW_FAR])
        for layer in layers
        for held in seed_generators.held_by(layer)
        if isinstance(held, keras.random.SeedGenerator)
    }


def _mixed(options: Sequence[Lineage], stage: Stage) -> Lineage:
    """Return the lineage of a part that comes from any of a stage's inputs."""
    first = options[0]
    if len(options) == 1:
        return first
    # A flipped copy of the data is a flip that the stage draws. Other data may be stored the other way round.
    is_copied = len({frozenset((id(each.owner), at) for each, at in one.columns) for one in options}) == 1
    is_flipped = is_copied and len({option.mirrors for option in options}) > 1
    return _one_of(options, Lineage(draws=frozenset([stage] * is_flipped)))


def is_stateless_draw(op: Op) -> bool:
    return op.type.startswith(("StatelessRandom", "StatelessSample")) and "GetKey" not in op.type


def _seed_of(op: Op) -> Value | None:
    """Return the operand from which a stateless op makes its numbers, unless it is given a ready key."""
    if not op.type.startswith("Stateless") or op.type in families.CONTROL_FLOW:
        return None
    has_key = any(value.dtype == tf.uint64 for value in op.inputs)
    seeds = [value for value in op.inputs if value.dtype.is_integer and value.shape.is_compatible_with([2])]
    # The shape, which comes first, may be two numbers too.
    return seeds[-1] if seeds and not has_key else None


def _formula(op: Op, operands: Sequence[Lineage], drawn: Set[Hashable]) -> int:
    if op.type in ("Identity", "Cast"):
        return operands[0].formula
    if drawn:
        return hash(frozenset({key for key in drawn if key is not op} or drawn))
    return hash((op.type, *(operand.formula for operand in operands)))


def _given(value: Value) -> Lineage:
    is_small = value.constant is not None and value.constant.size <= _LARGEST_SEED and value.dtype.is_numeric
    return Lineage(formula=hash(tuple(value.constant.flat)) + 1 if is_small else 0)  # type: ignore[union-attr]


def _is_opaque(op: Op) -> bool:
    return op.type in families.LOOPS and bool(effect_of(op) & (Effect.RANDOM | DRAWS_IN_ORDER))


def _union(parts: Iterable[Lineage]) -> Lineage:
    whole = Lineage()
    for part in parts:
        whole = Lineage(
            whole.columns | part.columns,
            whole.branches | part.branches,
            whole.draws | part.draws,
            whole.seeded_by | part.seeded_by,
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
        formula=hash(tuple(each.formula for each in (*options, chooser))),
        mirrors=frozenset.intersection(*mirrors),
        displacements=frozenset(moved),
        blended_by=frozenset().union(*(option.blended_by for option in options)),
    )


@dataclass
class _Follower:
    """Follows the values of one map."""

    _settings: Mapping[int, str]
    _uses: collections.Counter[int] = field(default_factory=collections.Counter)  # of each seed variable

    def results(self, function: Function, arguments: Sequence[Lineage]) -> list[Lineage]:
        known: dict[Value, Lineage] = dict(zip(function.arguments, arguments, strict=True))
        for op in function.ops:
            known.update(zip(op.outputs, self._outputs(op, known), strict=True))
        return [known.get(value) or _given(value) for value in function.results]

    def _outputs(self, op: Op, known: Mapping[Value, Lineage]) -> Sequence[Lineage]:
        operands = [known.get(value) or _given(value) for value in op.inputs]
        if op.type in families.SHAPE_QUERIES:
            return [Lineage()] * len(op.outputs)
        if op.type in families.CALLS and len(op.bodies[0].results) == len(op.outputs):
            return self.results(op.bodies[0], operands)
        if op.type in families.BRANCHES:
            options = zip(*(self.results(body, operands[1:]) for body in op.bodies), strict=True)
            # AutoGraph passes each variable that a branch could set through it, whether it does or not.
            return [
                each[0] if _is_passed_through(op, at) else _one_of(each, operands[0])
                for at, each in enumerate(options)
            ]
        if op.type in _CHOOSING and not operands[0].columns:
            return [_one_of(operands[1:], operands[0])]
        whole, drawn = _union(operands), self._draws(op)
        draws = whole.draws | drawn
        if (seed := _seed_of(op)) is not None:
            # Two seeds that are made of one draw in two ways give numbers that have nothing in common.
            key = ("stateless", operands[op.inputs.index(seed)].formula)
            whole, draws = replace(whole, seeded_by=whole.seeded_by | draws), frozenset({key})
        whole = replace(whole, draws=draws, is_known=whole.is_known and not _is_opaque(op))
        whole, formula = _with_geometry(whole, op, operands), _formula(op, operands, drawn)
        parts = [replace(whole, formula=formula + at) for at in range(len(op.outputs))]
        if op.type in families.PYTHON:
            return _after_python(parts, op, python_calls.function_of(op.attr("token")))
        return parts

    def _draws(self, op: Op) -> set[Hashable]:
        if op.type in families.DRAWS:
            seeds = op.attr("seed"), op.attr("seed2")
            return {op, seeds} if any(seeds) else {op}
        handle = op.inputs[0].captured if op.inputs else None
        is_generator = op.type == "RngReadAndSkip" or op.type.startswith("Stateful")
        if handle is None or not op.outputs or not (is_generator or effect_of(op) & Effect.SEED_STATE):
            return set()
        # Twin layers draw alike. One layer that is called twice does not, since each call moves its seed on.
        self._uses[id(handle)] += 1
        seed = np.ravel(resources.read_variable(handle))[-1 if is_generator else 0]
        return {op, ("variable", int(seed), self._uses[id(handle)], self._settings.get(id(handle)))}


def _is_passed_through(op: Op, position: int) -> bool:
    """Return whether each branch gives one and the same operand as this result."""
    sources = [(body.origin(body.results[position]), body.arguments) for body in op.bodies]
    given = {op.body_operands[names.index(value)] if value in names else None for value, names in sources}
    return len(given) == 1 and None not in given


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

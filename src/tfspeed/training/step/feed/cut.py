"""Cut a pipeline's last batched maps where the data is smallest: `map(f)` becomes `map(head)` and a rest.

The head keeps every draw, check and look-up, so seeds and errors are those of the pipeline. The rest holds
only ops that `fuse` has given to XLA and that are exact on any device, and gathers from captured arrays.
What comes from a cache counts as being on the device already, if the cache fits there.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.facts import analyse, batch_size
from tfspeed.compiler.analysis.target import TargetMachine
from tfspeed.compiler.ir import Batch, Filter, Function, Kind, Op, Stage, Trait, Value, edit, families
from tfspeed.compiler.ir.effects import effect_of, function_effect
from tfspeed.compiler.ir.ops import DOUBTFUL, CacheSpec, computes_with_floats, is_float
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.ir.stages import UNKNOWN_LENGTH, mapped, with_function
from tfspeed.compiler.passes.fusion.fuse import fuse
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.chain import composed
from tfspeed.compiler.rewriting.proposal import Rewrite
from tfspeed.compiler.vectorize.call import require
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal
from tfspeed.training.step.feed.entries import CachedPart, part_behind, with_entries

_NOTHING = Refusal("nothing-to-move", "no batched map at the pipeline's end makes its batches larger")
_QUOTIENTS = families.names("Div RealDiv")
# A GPU rounds these as a CPU does. It only approximates a float32 quotient, so that is computed in float64.
_EXACT = (
    families.COMPARISONS
    | _QUOTIENTS
    | families.names("Add AddV2 BiasAdd Sub Mul Neg Abs Square Floor Ceil Minimum Maximum ClipByValue IsNan")
    | families.names("Relu Relu6 Bitcast Cast ZerosLike OnesLike")
)
_OF_SAME_SHAPE = families.UNARY | families.names("Cast Identity")
_TYPES = (tf.bool, tf.uint8, tf.int8, tf.int16, tf.uint16, tf.int32, tf.uint32, tf.int64, tf.float32)
_SMALL_BYTES = 64  # for each example
_LEAST_SHRINKING = 2


@dataclass(frozen=True, eq=False)
class DeviceCut:
    head: Stage  # the pipeline that the host runs
    rest: Function  # of an element of `head`, and then of `held`
    held: tuple[Value, ...]  # captured tensors, and constants whose values XLA must not be told
    fixed: frozenset[int]  # the places in an element of what follows from its shapes
    # By their places, which hold stubs. Their entries follow the arguments of `rest`, in this order.
    cached: Mapping[int, CachedPart]


def cut(root: Stage, most_held_bytes: int, keeps_caches: bool = False) -> DeviceCut:
    """Return the pipeline in two parts, or raise Refusal. No more than so many bytes stay on the device."""
    tail, stage = [], root
    while stage.has(Trait.KEEPS_ORDER) or _keeps_full_batches(stage):
        tail.append(stage)
        stage = stage.source
    filters = [each for each in tail if isinstance(each, Filter)]
    maps, between = _last_maps(stage)
    source, size, tail = maps[0].source, batch_size(stage), tail + between
    if size is None or (filters and (len(maps) > 1 or type(source) is not Batch or source.size != size)):
        raise _NOTHING.at(None)
    whole = _with_early_shapes(composed([each.functions["f"] for each in maps]))
    joined = replace(with_function(maps[0], source, whole), direct=all(each.direct for each in maps))
    function = _fused(joined)
    ops, calls, hidden = _inlined(function)
    kept, kept_bytes = _to_keep(with_function(joined, source, function), most_held_bytes * keeps_caches, size)
    moved = _to_move(ops, kept, calls, size, holds_arrays=True)
    if sum(_bytes(value, size) for value in _held(moved, hidden)) > most_held_bytes - kept_bytes:
        moved = _to_move(ops, kept, calls, size, holds_arrays=False)
    crossing, held = edit.needed_from_outside(moved, function.results), _held(moved, hidden)
    sent = _total([value for value in crossing if value not in kept], size)
    if not (moved or kept) or _LEAST_SHRINKING * sent > _total(function.results, size):
        raise _NOTHING.at(None)

    bodies = {body for op in whole.ops for body in op.bodies}
    own = _own_ops(ops, moved, {op: call for op, call in calls.items() if call.bodies[0] in bodies})
    more, is_full = edit.spliced(
        lambda first: [tf.shape(first)[0] == size] if filters else [], function.arguments[:1]
    )
    results = (*is_full, *crossing)
    head: Stage = with_function(
        joined, source, edit.pruned(Function(function.arguments, (*own, *more), results))
    )
    cached = {}
    for place, value in enumerate(results):
        if value in kept and (found := with_entries(head, place)) is not None:
            head, cached[place] = found
    head = replace(head, length=UNKNOWN_LENGTH)
    for later in reversed(tail):
        head = replace(later.reading(head), length=UNKNOWN_LENGTH)
        if later in filters:
            head = replace(head, functions={"predicate": trace(lambda full, *_: [full], head.spec)})
    fixed = _fixed(ops)
    places = frozenset(place for place, value in enumerate(results) if value in fixed)
    return DeviceCut(head, _rest(moved, (*results, *held), function.results), held, places, cached)


def _keeps_full_batches(stage: Stage) -> bool:
    """Return whether this is the filter with which a batched map's remainder is dropped."""
    if not isinstance(stage, Filter) or stage.owner is not None:
        return False
    ops = [op for op in stage.function.ops if op.type != "Identity"]
    sizes = [int(v.constant) for v in ops[-1].inputs if v.constant is not None and not v.shape.rank]
    return [op.type for op in ops] == ["Shape", "StridedSlice", "Equal"] and sizes == [batch_size(stage)]


def _last_maps(end: Stage) -> tuple[list[Stage], list[Stage]]:
    """Return the maps that end here, of which only the first has any effect, and buffers among them."""
    maps, between, passed, stage = list[Stage](), list[Stage](), list[Stage](), end
    while stage.kind is Kind.PREFETCH or _can_be_joined(stage):
        if stage.kind is Kind.PREFETCH:
            passed.append(stage)
        else:
            maps, between, passed = [stage, *maps], between + passed, []
            if function_effect(stage.functions["f"]):
                break
        stage = stage.source
    maps = maps or [mapped(end, trace(lambda *parts: list(parts), datasets.flat_specs(end.spec)), None)]
    if not maps[0].functions["f"].arguments:
        raise _NOTHING.at(None)
    return maps, between


def _can_be_joined(stage: Stage) -> bool:
    return runs.is_editable(stage) and not any(DOUBTFUL in op.attrs for op in stage.all_ops())


def _to_keep(stage: Stage, most_bytes: int, size: int) -> tuple[set[Value], float]:
    """Return the map's large values that come from caches, and the bytes of those, if they all fit."""
    function, caches = stage.functions["f"], dict[Value, CacheSpec]()
    looked_up = (value for op in function.ops if op.cache for value in op.outputs)
    for value in (*function.arguments, *looked_up) if most_bytes else ():
        is_large = value.dtype in _TYPES and _SMALL_BYTES * size < _bytes(value, size) < math.inf
        if is_large and (part := part_behind(stage, value)) is not None:
            caches[value] = part.cache
    needed = sum(cache.examples * cache.example_bytes for cache in set(caches.values()))
    return (set(caches), needed) if needed <= most_bytes else (set(), 0)


def _is_gather(op: Op) -> bool:
    return op.type == "Gather" and op.inputs[0].captured is not None and op.inputs[0].static


def _keeps_shape(op: Op) -> bool:
    """Return whether the op cannot fail, and gives the shape of its one operand that is no scalar."""
    is_arithmetic = op.type in _EXACT and op.type in families.BROADCASTING and is_float(op.outputs[0])
    return op.type in _OF_SAME_SHAPE or (is_arithmetic and sum(v.shape.rank != 0 for v in op.inputs) == 1)


def _with_early_shapes(function: Function) -> Function:
    """Take a shape from the first value that has it, or from a gather's indices, for the draws' sake."""

    def changed(op: Op) -> Op | Sequence[Op]:
        if op.type != "Shape":
            return op
        [value] = op.inputs
        while (source := function.producers.get(value)) is not None and _keeps_shape(source):
            [value] = [each for each in source.inputs if each.shape.rank != 0] or source.inputs[:1]
        if source is None or not _is_gather(source):
            return op if value is op.inputs[0] else replace(op, inputs=(value,)).with_attrs(T=value.dtype)
        (table, indices), [shape] = source.inputs, op.outputs
        rest = table.shape[1:].as_list()
        ops, [made] = edit.spliced(
            lambda rows: [tf.concat([tf.shape(rows, shape.dtype), tf.constant(rest, shape.dtype)], 0)],
            [indices],
        )
        return [*ops, edit.identity(made, shape)]

    return edit.with_each_op(function, changed)


def _fused(stage: Stage) -> Function:
    """Return the map's function with calls for all that XLA can compile to the same bits."""
    # No rounding is tolerated before a map that reads the bits.
    bits = trace(
        lambda *parts: [tf.bitcast(p, tf.uint8) if p.dtype.is_floating else p for p in parts], stage.spec
    )
    facts = analyse(mapped(stage, bits, None), AccessPattern(), TargetMachine(least_fused_ops=1))
    rewrites = [proposal.new for proposal in fuse(stage, facts) if isinstance(proposal, Rewrite)]
    return (rewrites or [stage])[0].functions["f"]


def _inlined(function: Function) -> tuple[list[Op], dict[Op, Op], set[Value]]:
    """Return the ops with compiled calls written out, the call of each such op, and the calls' constants."""
    ops: list[Op] = []
    calls: dict[Op, Op] = {}
    hidden: set[Value] = set()
    for op in function.ops:
        body = op.bodies[0] if op.type in families.CALLS else None
        if body is None or not body.compiled or body.traced is not None or any(o.bodies for o in body.ops):
            ops.append(op)
            continue
        inner, results = edit.applied(body, op.inputs)
        copies = [edit.identity(a, b) for a, b in zip(results, op.outputs, strict=True) if a is not b]
        calls.update(dict.fromkeys(made := (*inner, *copies), op))
        ops += made
        hidden.update(value for value in op.inputs if value.constant is not None)
    return ops, calls, hidden


def _can_move(op: Op, calls: Collection[Op], holds_arrays: bool) -> bool:
    values = (*op.inputs, *op.outputs)
    if not holds_arrays and any(value.captured is not None and value.constant is None for value in op.inputs):
        return False
    if any(value.dtype not in _TYPES for value in values):
        return False
    if op.type == "Cast" and is_float(op.inputs[0]):
        return op.outputs[0].dtype == tf.float32  # Out of an integer's range, devices differ.
    if op in calls:
        return op.type in _EXACT or not computes_with_floats(op)
    return _is_gather(op) or op.type in ("Cast", "Identity")


def _to_move(
    ops: Sequence[Op], kept: Collection[Value], calls: Collection[Op], size: int, holds_arrays: bool
) -> list[Op]:
    """Return the ops that no op of the host needs, from the first that enlarge the data or read `kept`."""
    staying = [op for op in ops if not _can_move(op, calls, holds_arrays)]
    needed = edit.ancestry(ops, staying)
    moved: list[Op] = []
    on_device = set(kept)
    for op in (op for op in ops if op not in needed):
        if not on_device.isdisjoint(op.inputs) or _enlarges(op, size):
            moved.append(op)
            on_device.update(op.outputs)
    return moved


def _enlarges(op: Op, size: int) -> bool:
    taken = _total([value for value in op.inputs if not value.given], size)
    return _total(op.outputs, size) > max(taken, _SMALL_BYTES * size)


def _own_ops(ops: Sequence[Op], moved: Collection[Op], calls: dict[Op, Op]) -> list[Op]:
    """Return the head's ops. One of `calls` that has lost none is whole again. A gather leaves a check."""
    broken, own = {calls[op] for op in moved if op in calls}, list[Op]()
    for op in ops:
        if op not in moved:
            own.append(calls[op] if op in calls and calls[op] not in broken else op)
        elif _is_gather(op):
            own += _row_check(op.inputs[1], op.inputs[0].shape[0])
    return list(dict.fromkeys(own))


def _row_check(indices: Value, count: int) -> Sequence[Op]:
    def check(rows: tf.Tensor) -> list[tf.Tensor]:
        require(tf.cast(rows, tf.uint64) < count, f"A row is not in [0, {count})")
        return []

    return edit.spliced(check, [indices])[0]


def _held(moved: Sequence[Op], hidden: Collection[Value]) -> tuple[Value, ...]:
    used = dict.fromkeys(value for op in moved for value in op.inputs)
    return tuple(value for value in used if value in hidden or value.captured is not None)


def _fixed(ops: Sequence[Op]) -> set[Value]:
    fixed: set[Value] = set()
    for op in ops:
        follows = all(value in fixed or value.constant is not None for value in op.inputs)
        if op.type in families.SHAPE_QUERIES or (follows and not effect_of(op)):
            fixed.update(op.outputs)
    return fixed


def _rest(moved: Sequence[Op], operands: Sequence[Value], results: Sequence[Value]) -> Function:
    renames = {value: Value(value.dtype, value.shape) for value in operands}
    ops = [replace(edit.rewired(op, renames), after=frozenset(), device="") for op in moved]
    return Function(tuple(renames.values()), tuple(ops), tuple(renames.get(v, v) for v in results))


def with_exact_quotients(function: Function) -> Function:
    """Divide in float64. A float32 quotient is too far from any tie for that to round it another way."""

    def divided(left: tf.Tensor, right: tf.Tensor) -> list[tf.Tensor]:
        # LLVM would narrow a plain quotient to float32 again.
        return [tf.cast(tf.cast(left, tf.float64) * (1 / tf.cast(right, tf.float64)), tf.float32)]

    def changed(op: Op) -> Op | Sequence[Op]:
        if op.type not in _QUOTIENTS or not is_float(op.outputs[0]):
            return op
        ops, [quotient] = edit.spliced(divided, op.inputs)
        return [*ops, edit.identity(quotient, op.outputs[0])]

    return edit.with_each_op(function, changed)


def _bytes(value: Value, size: int) -> float:
    """Estimate the value's bytes in a batch of this size. All but a dense array of numbers is too large."""
    if (
        value.shape.rank is None
        or None in value.shape[1:]
        or not (value.dtype.is_numeric or value.dtype.is_bool)
    ):
        return math.inf
    return math.prod(size if n is None else n for n in value.shape) * value.dtype.size


def _total(values: Collection[Value], size: int) -> float:
    return sum(_bytes(value, size) for value in values)

"""Find the ops of a function that may be cached, and the places where it could be cut."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import tensorflow as tf

from tfspeed.compiler.ir import Effect, Function, Op, Value, edit, effect_of, families
from tfspeed.compiler.ir.effects import must_run
from tfspeed.compiler.ir.ops import CACHED, SKIPPABLE

# These cost about what reading their result from a cache does.
_CHEAP = (
    families.ELEMENTWISE
    | families.MOVES.keys()
    | families.SHAPE_QUERIES
    | families.CHECKS
    | families.REDUCTIONS
    | families.names("AddN OneHot Select Range ArgMax")
)
_UNKEYED = (tf.variant, tf.resource)


def cacheable(function: Function, allowed: Collection[Op], recurring: Collection[Value]) -> list[Op]:
    """Return the `allowed` ops whose results follow from the `recurring` arguments and their files."""
    file_names = [op.inputs[0] for op in function.ops if op.type == "ReadFile"]
    naming = edit.ancestry(function.ops, values=file_names)
    settled = {value for value in recurring if _can_be_key(value)}
    found, effects = [], {op.done for op in function.ops if effect_of(op) is not Effect.PURE}
    for op in function.ops:
        pure = op in allowed and effects.isdisjoint((op.done, *op.after)) and CACHED not in op.attrs
        if not pure or not all(value.given or value in settled for value in op.inputs) or _hides_files(op):
            continue
        if op in naming:
            # What works out a file's name runs every time: the name is how we tell that the file has changed.
            settled.update(filter(_can_be_key, op.outputs))
        else:
            settled.update(op.outputs)
            found.append(op)
    return found


def _can_be_key(value: Value) -> bool:
    return value.static and value.dtype not in _UNKEYED and value.shape.num_elements() > 0


def _hides_files(op: Op) -> bool:
    """Return whether the op reads files in a way that a cache cannot watch."""
    # A cache reads an example's files itself, first of all, by names that are part of its key.
    if op.type == "MatchingFiles" or (op.type == "ReadFile" and (op.inputs[0].given or op.after)):
        return True
    inner = {other.type for body in op.bodies for other in body.all_ops()}
    return bool(inner & families.FILE_READS or {op.type, *inner} & families.DATASET_BUILDERS)


def is_costly(op: Op) -> bool:
    if op.type in families.BRANCHES:
        return any(is_costly(inner) for body in op.bodies for inner in body.ops)
    return op.type not in _CHEAP


def last_costly(ops: Sequence[Op]) -> str:
    """Return the type of the last costly op, by which reports and plans name a cut."""
    names = ("DecodeJpeg" if SKIPPABLE in op.attrs else op.type for op in reversed(ops) if is_costly(op))
    return next(names, "")


def body_of(function: Function, region: Collection[Op]) -> Function:
    """Return the region as a function, from what it reads to what the other ops need of it."""
    inside = [op for op in function.ops if op in region]
    made = {value for op in inside for value in op.outputs}
    wanted = edit.needed_from_outside([op for op in function.ops if op not in region], function.results)
    return Function(
        tuple(edit.needed_from_outside(inside, ())), tuple(inside), tuple(v for v in wanted if v in made)
    )


def cuts(function: Function, ops: Sequence[Op], sizes: Mapping[Value, float]) -> Iterator[frozenset[Op]]:
    """Yield, for each depth of costly work, the work up to there and later cheap ops that enlarge nothing."""
    depths: dict[Value, int] = {}
    for op in ops:
        depths.update(dict.fromkeys(op.outputs, max(depths.get(v, 0) for v in op.inputs) + is_costly(op)))
    costly = [op for op in ops if is_costly(op) and op.outputs]
    for depth in sorted({depths[op.outputs[0]] for op in costly}):
        region = edit.ancestry(ops, [op for op in costly if depths[op.outputs[0]] <= depth])
        size = _kept_bytes(function, region, sizes)
        for op in ops:
            if op not in region and op.outputs and not is_costly(op) and 0 < depths[op.outputs[0]] <= depth:
                further = region | edit.ancestry(ops, [op])
                if (smaller := _kept_bytes(function, further, sizes)) <= size:
                    region, size = further, smaller
        # A check of what the region alone sees need not be made again, nor its operands kept.
        for op in filter(must_run, ops):
            further = region | edit.ancestry(ops, [op])
            if _kept_bytes(function, further, sizes) < size:
                region = further
        if size < float("inf") and body_of(function, region).results:
            yield frozenset(region)


def _kept_bytes(function: Function, region: Collection[Op], sizes: Mapping[Value, float]) -> float:
    return sum(sizes.get(value, float("inf")) for value in body_of(function, region).results)

"""Decide which ops of a per-example function run on the batch, and write that batched function.

The ops that stay per example are the head, and the others the tail. Nothing in the head needs the tail.
What the head hands on has one shape, or is a light row, which it packs.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.analysis.reuse import reused
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Effect, Function, Op, Value, edit, effect_of, families
from tfspeed.compiler.ir.effects import OBSERVABLE, calls_python
from tfspeed.compiler.ir.ops import CACHED
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.vectorize.call import Batched, RaggedBatch, Shared, Stacked, stack, unbatchable
from tfspeed.compiler.vectorize.interpreter import Interpreter
from tfspeed.compiler.vectorize.ragged import layout, packed
from tfspeed.compiler.vectorize.repeats import without_repeats
from tfspeed.compiler.vectorize.rounding import RoundingSensitiveOps
from tfspeed.refusal import Refusal

# A loop inside the batch is worth it only to keep this many earlier ops batched.
_OPS_WORTH_A_LOOP = 3
# Each cut that fails is traced again. After this many ops in all, the function stays per example.
_MOST_TRACED_OPS = 6000
# A row is packed only to batch this many ops more, and an op on rows loops only to keep so many batched.
_OPS_WORTH_A_PACKED_ROW, _OPS_WORTH_A_LOOP_OVER_ROWS = 4, 12
_SCOPE = "batched"
_VARYING = unbatchable("it reads a value whose shape differs from one example to the next, or is not known")


@dataclass(frozen=True)
class Padding:
    """Describes what `padded_batch` does to one part of an element."""

    shape: tuple[int, ...]  # -1 stands for the largest size in the batch
    filler: tf.Tensor


@dataclass(frozen=True)
class Split:
    head: frozenset[Op]
    carried: tuple[Value, ...]  # what the head hands to the batch; never empty
    tail: Function  # from the carried values, stacked, to the results, stacked
    batched: int  # how many ops left the head
    unbatchable: Mapping[Op, Refusal]  # the ops that forced the cut or a loop, each with its reason
    packing: tuple[Op, ...] = ()  # these follow the head, and make some of what is carried


def split(
    function: Function,
    sensitive: RoundingSensitiveOps,
    per_example: Collection[Op] = (),
    paddings: Sequence[Padding] = (),
    packs_results: bool = False,
) -> Split:
    """Cut a function into its head and its batched tail. `per_example` are ops that must be in the head.

    With `paddings`, one for each result, the tail pads its results, but for carried ones of varying shape.
    With `packs_results`, it packs those that are rows.
    """
    traced = 0
    forced, looped, reasons = set(per_example), set[Op](), dict[Op, Refusal]()
    while True:
        head, stuck, rows = _head(function, forced, bool(paddings), packs_results)
        ops = [op for op in function.ops if op not in head]
        if ops and (traced := traced + sum(map(edit.size_of, ops))) > _MOST_TRACED_OPS:
            forced.update(function.ops)
            continue
        packing = {row: packed.packing(row) for row in rows}
        carried = tuple(packing[v].outputs[0] if v in packing else v for v in _carried(function, ops))
        unpacking = [packed.unpacking(op.outputs[0], row) for row, op in packing.items()]
        part = Function(carried, (*unpacking, *ops), function.results)
        tail, failures = _batched(part, paddings, packs_results, looped, sensitive)
        if not failures:
            batched, reasons = len(ops) - len(looped - head), dict.fromkeys(stuck, _VARYING) | reasons
            return Split(frozenset(head), carried, tail, batched, reasons, tuple(packing.values()))
        for op, reason in failures.items():
            reasons.setdefault(op, reason)
            (looped if op not in looped and _worth_a_loop(op, ops) else forced).add(op)


def _head(
    function: Function, forced: set[Op], pads: bool, packs_results: bool
) -> tuple[set[Op], list[Op], list[Value]]:
    """Return the head, the ops that shapes have forced into it, and the rows that it must pack."""
    head, stuck = _closed(function, forced, packed.is_light)
    tail = [op for op in function.ops if op not in head]
    read, ready = {value for op in tail for value in op.inputs}, _packed_rows(function)
    varying = [value for value in _carried(function, tail) if not _stackable(value) and value not in ready]
    # A padded batch takes no packed row beside those that it pads.
    packs_all = packs_results or (pads and any(value in read for value in (*varying, *ready)))
    rows = [value for value in varying if packs_all or value in read]
    if not rows or packs_results:
        return head, stuck, rows
    plain, why = _closed(function, forced, lambda _: False, packs=not pads)
    # A map that only packs is a call that there would not be.
    cost = _OPS_WORTH_A_PACKED_ROW * (len(rows) + (not head))
    return (
        (head, stuck, rows)
        if all(map(packed.is_light, rows)) and len(plain - head) >= cost
        else (plain, why, [])
    )


def _packed_rows(function: Function) -> set[Value]:
    return {op.inputs[0] for op in function.ops if packed.unpacks_a_row(op)}


def _carried(function: Function, tail: Sequence[Op]) -> tuple[Value, ...]:
    needed = edit.needed_from_outside(tail, function.results)
    whole = len(tail) == len(function.ops)
    if whole and all(value in needed or _stackable(value) for value in function.arguments):
        # Stacking an unused argument costs less than a map that drops it.
        needed = list(function.arguments)
    # The tail learns the size of the batch from what is carried.
    return tuple(needed) or (Value.of(False, tf.bool),)


def _closed(
    function: Function, head: set[Op], may_pack: Callable[[Value], bool], packs: bool = True
) -> tuple[set[Op], list[Op]]:
    """Grow the head until `batch` can stack all that the tail needs. Also return the ops that began that."""
    first: list[Op] = []
    ready = _packed_rows(function) if packs else set()

    def is_loose(value: Value) -> bool:
        return not (_stackable(value) or value in ready or may_pack(value))

    while True:
        head = edit.ancestry(function.ops, head)
        available = (*function.arguments, *(value for op in head for value in op.outputs))
        loose = set(filter(is_loose, available))
        stuck = []
        for op in function.ops:
            if op not in head and not loose.isdisjoint(op.inputs):
                stuck.append(op)
                loose.update(filter(is_loose, op.outputs))
        if not stuck:
            return head, first
        first.append(stuck[0])
        head.update(stuck)


def _stackable(value: Value) -> bool:
    return value.given or layout.is_dense(value)


def _worth_a_loop(op: Op, ops: Sequence[Op]) -> bool:
    varying = [value for value in op.outputs if not _stackable(value)]
    varying += filter(layout.is_row, op.inputs)
    if effect_of(op) & (Effect.SEED_STATE | OBSERVABLE) or not all(map(packed.is_light, varying)):
        return False
    if CACHED in op.attrs or op.type in families.FILE_READS or calls_python(op):
        return False  # Waiting is best shared out, example by example.
    least = _OPS_WORTH_A_LOOP_OVER_ROWS if varying else _OPS_WORTH_A_LOOP
    return op.type in families.DRAWS or len(edit.ancestry(ops, [op])) > least


def _batched(
    part: Function,
    paddings: Sequence[Padding],
    packs: bool,
    looped: Collection[Op],
    sensitive: RoundingSensitiveOps,
) -> tuple[Function, dict[Op, Refusal]]:
    """Return the batched form of a part of a function, which is of no use if any op is refused."""

    def work() -> tuple[Function, dict[Op, Refusal]]:
        failures: dict[Op, Refusal] = {}
        tail = _trace_tail(part, paddings, packs, looped, sensitive, failures)
        return Function((), (), ()) if failures else without_repeats(simplify(tail)), failures

    fillers = tuple((padding.shape, tf.io.serialize_tensor(padding.filler).numpy()) for padding in paddings)
    return reused(("batch", fillers, packs), part, work, looped, sensitive.always, sensitive.on_subnormals)


def _trace_tail(
    part: Function,
    paddings: Sequence[Padding],
    packs: bool,
    looped: Collection[Op],
    sensitive: RoundingSensitiveOps,
    failures: dict[Op, Refusal],
) -> Function:
    """Return the batched ops. It goes on past a refusal, so that one trace finds all the `failures`."""
    carried, ops, results = part.arguments, part.ops, part.results

    def body(*tensors: tf.Tensor) -> list[tf.Tensor]:
        size = tf.shape(tensors[0])[0]
        arguments: dict[Value, Batched] = dict(zip(carried, map(Stacked, tensors), strict=True))
        interpreter = Interpreter(size, looped, arguments, sensitive)
        lost: set[Value] = set()
        for number, op in enumerate(ops):
            if lost.isdisjoint(op.inputs):
                try:
                    with tf.name_scope(f"{_SCOPE}{number}"):
                        interpreter.run(op)
                    continue
                except Refusal as refusal:
                    failures[op] = refusal.at(None)  # A copy, which holds no frames.
            for value in op.outputs:
                if _stackable(value):
                    stand_in = tf.raw_ops.Placeholder(dtype=value.dtype, shape=[None, *value.shape])
                    interpreter.values[value] = Stacked(stand_in)
                elif packed.is_light(value):
                    stand_in = tf.raw_ops.Placeholder(dtype=value.dtype, shape=value.shape)
                    interpreter.values[value] = RaggedBatch(stand_in, tf.zeros([size], tf.int32))
                else:
                    lost.add(value)
        for op in ops:
            for value in set(op.outputs).intersection(results) - lost:
                if isinstance(interpreter.operand(value), Shared) and not _stackable(value):
                    failures[op] = unbatchable("its result cannot be repeated for each example")
                elif paddings and not _can_pad(value):
                    failures[op] = unbatchable("the shape of its result is not known well enough to pad it")
        if failures:
            return []
        batches = []
        for value, padding in itertools.zip_longest(results, paddings):
            if packs:
                batches.append(packed.as_batch(interpreter.operand(value), value.shape, size))
            elif padding is None or (value in carried and not value.static):
                batches.append(_as_batch(interpreter.operand(value), value, size))
            else:
                batches.append(_as_padded(interpreter.operand(value), padding, size))
        return batches

    tail = trace(body, [tf.TensorSpec(tf.TensorShape([None]).concatenate(v.shape), v.dtype) for v in carried])
    return replace(tail, ops=tuple(_credited(op, ops) for op in tail.ops)).with_trace(tail.traced)


def _credited(op: Op, sources: Sequence[Op]) -> Op:
    """Give an op that a rule wrote the source line of the op that it stands for."""
    number = op.traceback.op.name.partition("/")[0].removeprefix(_SCOPE)
    return replace(op, traceback=sources[int(number)].traceback if number.isdigit() else None)


def _as_batch(result: Batched, value: Value, size: tf.Tensor) -> tf.Tensor:
    return layout.to_stacked(result, value.shape) if isinstance(result, RaggedBatch) else stack(result, size)


def _can_pad(value: Value) -> bool:
    return value.static or (value.shape.rank is not None and value.shape[1:].is_fully_defined())


def _as_padded(result: Batched, padding: Padding, size: tf.Tensor) -> tf.Tensor:
    # The caller has seen to it that each size that is known fits the padded shape.
    if isinstance(result, RaggedBatch):
        return layout.to_padded(result, list(padding.shape), padding.filler)
    stacked = stack(result, size)
    extra = [[0, max(want - have, 0)] for want, have in zip(padding.shape, result.shape, strict=True)]
    if not any(map(any, extra)):
        return stacked
    return tf.pad(stacked, [[0, 0], *extra], constant_values=padding.filler)

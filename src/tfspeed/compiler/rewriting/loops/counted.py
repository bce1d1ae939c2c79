"""Read a `tf.while_loop` whose number of iterations is known before it starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit, given_tensor, replay
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Op, Value, edit, function_effect, indices_of
from tfspeed.compiler.ir.effects import must_run
from tfspeed.compiler.vectorize.call import unbatchable

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_UNCOUNTED = unbatchable("the number of the loop's iterations is not known before it starts")


@dataclass(frozen=True)
class CountedLoop:
    """Holds a loop's parts. A variable is named by its position among the op's operands."""

    state: tuple[int, ...]
    counters: Mapping[int, int]  # these only grow by a fixed step
    fixed: tuple[Value, ...]  # what the loop reads of the function around it
    body: Function  # from the state, the counters and `fixed` to the next state
    limits: Function  # from `fixed` to the numbers that the `limited` counters must stay below
    limited: tuple[int, ...]
    item_shapes: Mapping[int, tf.TensorSpec]  # of the lists, by their position in `state`

    def iterations(self, first: Sequence[tf.Tensor], fixed: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return their number as an int64, which is not positive if there are none."""
        counts = [
            -((tf.cast(first[n], tf.int64) - tf.cast(limit, tf.int64)) // self.counters[n])
            for n, limit in zip(self.limited, replay(self.limits, fixed), strict=True)
        ]
        return tf.reduce_min(counts)

    def cut_at_one_end(self) -> Iterator[Value]:
        """Yield the values from outside the loop of which an iteration takes `x[i:]` or `x[:i]`."""
        for op in self.body.ops:
            if op.type != "StridedSlice" or op.outputs[0].static or not (whole := op.inputs[0]).shape.rank:
                continue
            first = indices_of(op, whole.shape.rank)[0]
            if (whole.given or whole in self.fixed) and (first.from_start or first.to_end):
                yield whole


def counted_loop(op: Op, around: Function) -> CountedLoop:
    """Return the parts of a loop, or raise a Refusal."""
    [body], [condition] = (list(map(simplify, op.functions[name])) for name in ("body", "cond"))
    kept = [n for n, value in enumerate(body.arguments) if body.results[n] is value]
    changing = [n for n in range(len(op.inputs)) if n not in kept]
    lists = {op.inputs[n]: _tensor_behind(op.inputs[n], around) for n in kept}
    read = (*(op.inputs[n] for n in kept), *filter(None, lists.values()))
    fixed = tuple(value for value in dict.fromkeys(read) if not value.given)

    def in_place(function: Function) -> Function:
        own = [op.inputs[n] if n in kept else value for n, value in enumerate(function.arguments)]
        ops, results = edit.applied(function, own)
        ops = tuple(new for old in ops for new in _indexing_first(old, lists))
        return simplify(Function((*(own[n] for n in changing), *fixed), ops, results))

    body, condition = in_place(body), in_place(condition)
    arguments = dict(zip(changing, body.arguments, strict=False))
    counters = {n: step for n in changing if (step := _step_of(arguments[n], body.results[n], body))}
    state = [n for n in changing if n not in counters]
    places = dict(zip(condition.arguments, changing, strict=False))
    tests = list(_tests(condition.results[0], condition))
    limits = edit.pruned(Function(fixed, condition.ops, tuple(limit for _, limit in tests)))
    if not tests or any(places.get(counter) not in counters for counter, _ in tests):
        raise _UNCOUNTED
    has_effects = function_effect(condition) or any(map(must_run, condition.ops))
    if has_effects or not set(edit.needed_from_outside(limits.ops, limits.results)) <= set(fixed):
        raise _UNCOUNTED
    shapes = {place: _item_shape(op.inputs[n], around, body) for place, n in enumerate(state)}
    ordered = (*(arguments[n] for n in (*state, *counters)), *fixed)
    return CountedLoop(
        tuple(state),
        counters,
        fixed,
        edit.pruned(Function(ordered, body.ops, tuple(body.results[n] for n in state))),
        limits,
        tuple(places[counter] for counter, _ in tests),
        {place: shape for place, shape in shapes.items() if shape is not None},
    )


def _step_of(argument: Value, result: Value, body: Function) -> int | None:
    addition = body.producers.get(result)
    if addition is None or addition.type not in ("Add", "AddV2") or result.dtype not in (tf.int32, tf.int64):
        return None
    steps = [value.constant for value in addition.inputs if value is not argument]
    if argument.shape.rank != 0 or len(steps) != 1 or steps[0] is None or steps[0].ndim:
        return None
    return int(steps[0]) if steps[0] > 0 else None


def _tests(verdict: Value, condition: Function) -> Iterator[tuple[Value, Value]]:
    """Yield the pairs of which the verdict says that the first is less than the second."""
    op = condition.producers.get(verdict)
    if verdict.constant is not None and verdict.constant.ndim == 0 and verdict.constant:
        return
    if op is None or verdict.shape.rank != 0 or op.type not in ("LogicalAnd", "Less", "Greater"):
        raise _UNCOUNTED
    if op.type == "LogicalAnd":
        yield from (test for part in op.inputs for test in _tests(part, condition))
    else:
        yield (op.inputs[0], op.inputs[1]) if op.type == "Less" else (op.inputs[1], op.inputs[0])


def _tensor_behind(value: Value, around: Function) -> Value | None:
    """Return the tensor whose slices a list holds, as `tf.map_fn` and `tf.scan` make one."""
    op = around.producers.get(value)
    return op.inputs[0] if op is not None and op.type == "TensorListFromTensor" else None


def _item_shape(first: Value, around: Function, body: Function) -> tf.TensorSpec | None:
    op = around.producers.get(first)
    if op is None or op.type != "TensorListReserve" or (sizes := op.inputs[0].constant) is None:
        return None
    dtype = op.attr("element_dtype")
    shape = tf.TensorShape([None if size < 0 else size for size in sizes] if sizes.ndim else None)
    if not shape.is_fully_defined():
        items = (o.inputs[2] for o in body.all_ops() if o.type == "TensorListSetItem")
        shapes = {tuple(item.shape) if item.static else None for item in items if item.dtype == dtype}
        if len(shapes) != 1 or None in shapes or not shape.is_compatible_with(found := shapes.pop()):
            return None
        shape = tf.TensorShape(found)
    return tf.TensorSpec(shape, dtype)


def _indexing_first(op: Op, fixed: Mapping[Value, Value | None]) -> Sequence[Op]:
    """Write a read of one slice of a fixed value as a gather, whose rule does not repeat that value."""
    if "then_branch" in op.functions:

        def inside(branch: Function) -> Function:
            own = {
                inner: None
                for inner, outer in zip(branch.arguments, op.inputs[1:], strict=True)
                if outer in fixed
            }
            return replace(branch, ops=tuple(new for old in branch.ops for new in _indexing_first(old, own)))

        return [op.with_bodies(inside)]
    if not op.inputs or op.inputs[0] not in fixed:
        return [op]
    if op.type == "TensorListGetItem" and (tensor := fixed[op.inputs[0]]) is not None:
        ops, [result] = edit.spliced(lambda x, index: [tf.gather(x, index)], [tensor, op.inputs[1]])
        return [*ops, edit.identity(result, op.outputs[0])]
    if op.type != "StridedSlice" or not op.inputs[0].shape.rank or not op.inputs[1].static:
        return [op]
    index, strides = indices_of(op, op.inputs[0].shape.rank)[0], op.inputs[3].constant
    if strides is None or strides[0] != 1 or not index.shrinks or index.from_start or index.position != 0:
        return [op]

    def gathered(x: tf.Tensor, begin: tf.Tensor, end: tf.Tensor) -> list[tf.Tensor]:
        one = tf.gather(x, tf.where(begin[0] < 0, begin[0] + tf.shape(x, begin.dtype)[0], begin[0]))
        if len(strides) == 1:
            return [one]
        rest = replace(op, after=frozenset()).with_attrs(**{mask: op.attr(mask) >> 1 for mask in _MASKS})
        return emit(rest, [one, begin[1:], end[1:], given_tensor(Value.of(strides[1:], begin.dtype))])[1]

    ops, [result] = edit.spliced(gathered, op.inputs[:3])
    return [*ops, edit.identity(result, op.outputs[0])]

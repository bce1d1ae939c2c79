"""Rewrite a loop's body so that it says what it adds to its rows and lists, and no longer carries them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit, given_tensor
from tfspeed.compiler.canonicalize.simplify import branches_of
from tfspeed.compiler.ir import Function, Op, Value, edit, families, indices_of
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.vectorize.call import require, unbatchable
from tfspeed.compiler.vectorize.ragged import layout


class _Plain(NamedTuple):
    tensor: tf.Tensor
    length: Any = None  # of a row; it is told without the row's contents wherever that can be done


class _Window(NamedTuple):
    """The last `length` elements of a log, once this iteration has `added` its own."""

    length: tf.Tensor
    added: tf.Tensor


class _Writes(NamedTuple):
    """A list of this `length`, with the items that this iteration has written and their places."""

    length: tf.Tensor
    places: tf.Tensor
    items: tf.Tensor


_Known = _Plain | _Window | _Writes


def step_of(body: Function, carried: int, item_shapes: Mapping[int, tf.TensorSpec]) -> Function:
    """Return the step of a body whose first arguments and results, so many, are its state.

    The step takes a number for each part of the state: the part itself, or the length of a row or a list.
    Then come the body's other arguments, and for each row its log and where that ends before this iteration.
    It gives the next numbers, what is added to each row, the places and items for each list, and the body's
    other results.
    """
    state, others = body.arguments[:carried], body.arguments[carried:]
    rows = [n for n, value in enumerate(state) if layout.is_row(value)]
    scalar = tf.TensorSpec([], tf.int32)

    def step(*tensors: tf.Tensor) -> list[tf.Tensor]:
        numbers, given, logs = (
            tensors[:carried],
            tensors[carried : len(body.arguments)],
            tensors[len(body.arguments) :],
        )
        writer = _Writer(dict(zip(rows, zip(logs[::2], logs[1::2], strict=True), strict=True)), item_shapes)
        writer.counts_lists = any(op.type == "TensorListLength" for op in body.all_ops())
        writer.origins.update({value: n for n, value in enumerate(state) if not layout.is_dense(value)})
        writer.with_state.update(state)
        known = [writer.at_the_start(n, number) for n, number in enumerate(numbers)]
        results = writer.run(body, [*known, *map(_measured, given)])
        following = [
            writer.as_part_of(n if n in rows or n in item_shapes else None, value, result)
            for n, (value, result) in enumerate(zip(body.results[:carried], results, strict=False))
        ]
        return [
            *(part[0] for part in following),
            *(part.added for part in following if isinstance(part, _Window)),
            *(tensor for part in following if isinstance(part, _Writes) for tensor in part[1:]),
            *map(writer.contents, body.results[carried:], results[carried:]),
        ]

    specs = [value.spec if layout.is_dense(value) else scalar for value in state]
    return trace(
        step, [*specs, *(v.spec for v in others), *(s for n in rows for s in (state[n].spec, scalar))]
    )


def _measured(tensor: tf.Tensor) -> _Plain:
    if not tensor.shape.rank or tensor.dtype in (tf.variant, tf.resource):
        return _Plain(tensor)
    return _Plain(tensor, tf.shape(tensor)[0] if tensor.shape[0] is None else tf.constant(tensor.shape[0]))


def _nothing(like: tf.Tensor | tf.TensorSpec, skipped: int = 1) -> tf.Tensor:
    return tf.zeros([0, *like.shape[skipped:]], like.dtype)


def _joined(first: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
    parts = [part for part in (first, *rest) if part.shape[0] != 0]
    return tf.concat(parts, 0) if parts else first


@dataclass
class _Writer:
    logs: Mapping[int, tuple[tf.Tensor, tf.Tensor]]  # by the place of a row in the state
    item_shapes: Mapping[int, tf.TensorSpec]  # by that of a list
    counts_lists: bool = False
    # For the values that are a row or a list of the state in a later form, its place in the state.
    origins: dict[Value, int] = field(default_factory=dict)
    with_state: set[Value] = field(default_factory=set)  # what depends on the state, or is made in a branch

    def at_the_start(self, place: int, number: tf.Tensor) -> _Known:
        if place in self.logs:
            return _Window(number, _nothing(self.logs[place][0]))
        if place in self.item_shapes:
            return _Writes(number, tf.zeros([0], tf.int32), _nothing(self.item_shapes[place], 0))
        return _measured(number)

    def contents(self, value: Value, known: _Known) -> tf.Tensor:
        if isinstance(known, _Plain):
            return known.tensor
        if isinstance(known, _Writes):
            raise unbatchable("the loop reads a TensorArray that it writes")
        log, end = self.logs[self.origins[value]]
        if known.added.shape[0] == 0:
            return log[end - known.length : end]
        earlier = known.length - tf.shape(known.added)[0]
        return _joined(log[end - tf.maximum(earlier, 0) : end], known.added[tf.maximum(-earlier, 0) :])

    def as_part_of(self, origin: int | None, value: Value, known: _Known) -> _Known:
        """Return the value as a later form of that part of the state, or as a plain tensor."""
        if origin is not None and self.origins.get(value) == origin:
            return known
        if origin in self.item_shapes:
            raise unbatchable("the loop replaces a TensorArray")
        tensor = self.contents(value, known)
        if origin is None:
            return _Plain(tensor, known.length)
        if known.length is None or not tensor.shape[1:].is_subtype_of(self.logs[origin][0].shape[1:]):
            raise unbatchable("more than the first axis of a loop variable changes")
        return _Window(known.length, tensor)

    def run(self, function: Function, operands: Sequence[_Known]) -> list[_Known]:
        known = dict(zip(function.arguments, operands, strict=True))

        def of(value: Value) -> _Known:
            return known[value] if value in known else _measured(given_tensor(value))

        for op in function.ops:
            if not self.with_state.isdisjoint(op.inputs):
                self.with_state.update(op.outputs)
            self._follow(op)
            known.update(zip(op.outputs, self._results(op, list(map(of, op.inputs))), strict=True))
        return list(map(of, function.results))

    def _follow(self, op: Op) -> None:
        """Note which of the op's results are a later form of a row or a list."""
        if "then_branch" in op.functions and not self.with_state.isdisjoint(op.inputs):
            for branch in op.bodies:
                pairs = zip(branch.arguments, op.inputs[1:], strict=True)
                self.origins.update({inner: self.origins[v] for inner, v in pairs if v in self.origins})
                self.with_state.update(branch.arguments, branch.producers)
                for inner in branch.ops:
                    self._follow(inner)
            for value, *sides in zip(op.outputs, *(branch.results for branch in op.bodies), strict=True):
                if len(found := {self.origins[side] for side in sides if side in self.origins}) == 1:
                    self.origins[value] = found.pop()
        elif op.inputs and op.inputs[0] in self.origins and _hands_on(op):
            self.origins[op.outputs[0]] = self.origins[op.inputs[0]]

    def _results(self, op: Op, operands: Sequence[_Known]) -> Sequence[_Known]:
        first = operands[0] if operands else None
        if "then_branch" in op.functions and not self.with_state.isdisjoint(op.inputs):
            return self._branched(op, operands)
        if isinstance(first, _Writes):
            return [self._of_list(op, first, operands)]
        if op.type in ("Shape", "Size") and layout.is_row(op.inputs[0]) and first is not None:
            measured = first.added if isinstance(first, _Window) else first.tensor
            if measured.shape[0] != 0:
                emit(edit.keep_alive(op.inputs), [tf.constant(True), measured])
            shape = tf.cast(tf.stack([first.length, *op.inputs[0].shape[1:]]), op.outputs[0].dtype)
            return [_measured(shape if op.type == "Shape" else tf.reduce_prod(shape))]
        is_window = isinstance(first, _Window) and _hands_on(op)
        tensors = list(map(self.contents, op.inputs[is_window:], operands[is_window:]))
        if isinstance(first, _Window) and is_window:
            added = _joined(first.added, *tensors[:-1]) if op.type == "ConcatV2" else first.added
            return [_Window(_length(op, operands), added)]
        results = emit(op, tensors)[1]
        for value, tensor in zip(op.outputs, results, strict=True):
            tensor.set_shape(value.shape)
        is_late = len(results) == 1 and op.outputs[0] in self.with_state and layout.is_row(op.outputs[0])
        if is_late and (length := _length(op, operands)) is not None:
            return [_Plain(results[0], length)]
        return list(map(_measured, results))

    def _branched(self, op: Op, operands: Sequence[_Known]) -> list[_Known]:
        if op.inputs[0].dtype != tf.bool or op.inputs[0].shape.rank != 0:
            raise unbatchable("a condition in the loop is not one truth value")
        kinds: list[Any] = []

        def side(branch: Function) -> list[tf.Tensor]:
            results = zip(op.outputs, branch.results, self.run(branch, operands[1:]), strict=True)
            parts = [
                self.as_part_of(self.origins.get(outer), inner, known) for outer, inner, known in results
            ]
            kinds[:] = map(type, parts)
            # Only a row's length is handed on.
            parts = [
                part
                if part.length is not None
                else _Plain(part[0], tf.shape(part[0])[0] if layout.is_row(value) else tf.constant(0))
                for part, value in zip(parts, op.outputs, strict=True)
            ]
            return [tensor for part in parts for tensor in part]

        otherwise, then = (functools.partial(side, branch) for branch in branches_of(op))
        flat = iter(tf.nest.flatten(tf.cond(self.contents(op.inputs[0], operands[0]), then, otherwise)))
        results = [kind(*(next(flat) for _ in kind._fields)) for kind in kinds]
        for n, value in enumerate(op.outputs):
            if isinstance(results[n], _Plain):
                results[n].tensor.set_shape(value.shape)
                results[n] = results[n] if layout.is_row(value) else _measured(results[n].tensor)
        return results

    def _of_list(self, op: Op, writes: _Writes, operands: Sequence[_Known]) -> _Known:
        if op.type == "Identity":
            return writes
        if op.type == "TensorListLength":
            return _Plain(writes.length)
        if op.type != "TensorListSetItem":
            raise unbatchable("the loop reads a TensorArray that it writes")
        place, item = map(self.contents, op.inputs[1:], operands[1:])
        grows = op.attr("resize_if_index_out_of_bounds")
        require(
            place >= 0 if grows else (place >= 0) & (place < writes.length), "An index is not in its list"
        )
        item = tf.ensure_shape(item, writes.items.shape[1:])
        length = tf.maximum(writes.length, place + 1) if grows and self.counts_lists else writes.length
        return _Writes(length, _joined(writes.places, place[None]), _joined(writes.items, item[None]))


def _hands_on(op: Op) -> bool:
    """Return whether the op only adds to the end of its first operand, or cuts off its start."""
    if op.type == "StridedSlice":
        return _slices_a_row(op) and indices_of(op, op.inputs[0].shape.rank)[0].to_end
    return op.type in ("Identity", "TensorListSetItem") or _joins_rows(op)


def _joins_rows(op: Op) -> bool:
    if op.type != "ConcatV2" or (axis := op.inputs[-1].constant) is None or not layout.is_row(op.outputs[0]):
        return False
    inner = op.outputs[0].shape[1:]
    return int(axis) in (0, -1 - inner.rank) and all(
        v.shape.rank and v.shape[1:] == inner for v in op.inputs[:-1]
    )


def _slices_a_row(op: Op) -> bool:
    strides = op.inputs[3].constant
    if not layout.is_row(op.inputs[0]) or strides is None or not op.inputs[1].static or (strides != 1).any():
        return False
    first, *others = indices_of(op, op.inputs[0].shape.rank)
    is_whole = all(i.axis is not None and i.from_start and i.to_end and not i.shrinks for i in others)
    return is_whole and first.axis == 0 and first.position == 0 and not first.shrinks


def _length(op: Op, operands: Sequence[Any]) -> tf.Tensor | None:
    """Return the length of the op's row from its operands' lengths, as it is if the op does not fail."""
    if _joins_rows(op):
        return functools.reduce(tf.add, (operand.length for operand in operands[:-1]))
    if op.type == "StridedSlice" and _slices_a_row(op):
        whole, index = operands[0].length, indices_of(op, op.inputs[0].shape.rank)[0]
        begin, end = (layout.as_lengths(operand.tensor[0]) for operand in operands[1:3])
        begin, end = (
            tf.where(at < 0, tf.maximum(whole + at, 0), tf.minimum(at, whole)) for at in (begin, end)
        )
        return tf.maximum((whole if index.to_end else end) - (0 if index.from_start else begin), 0)
    if op.type == "Fill" and isinstance(operands[0], _Plain):
        return tf.maximum(layout.as_lengths(operands[0].tensor[0]), 0)
    if op.type == "Range" and op.outputs[0].dtype.is_integer and op.inputs[2].constant == 1:
        return tf.maximum(layout.as_lengths(operands[1].tensor - operands[0].tensor), 0)
    shaped = [operand for operand, value in zip(operands, op.inputs, strict=True) if value.shape.rank != 0]
    return shaped[0].length if op.type in families.ELEMENTWISE and len(shaped) == 1 else None

"""Write a function again so that a region of its ops works on the crops alone.

The shapes of the region's whole results are worked out from those of its operands, and each
op's check of those shapes stays where the op stood.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import Op, Value, can_fail, edit, families, indices_of
from tfspeed.compiler.rewriting.chain import Chain
from tfspeed.compiler.rewriting.crops import JOINS, Window, data_of, is_masked, joined_axis, windows_before
from tfspeed.compiler.rewriting.runs import edited
from tfspeed.compiler.vectorize.call import require
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import Size, SymbolicLengths


def with_crops_first(
    run: Chain, lengths: SymbolicLengths, crops: Mapping[Op, Window], region: Collection[Op]
) -> Chain:
    """Return the run with the ops of `region` applied to the `crops` of their operands."""
    writer, untouched = _Writer(lengths, crops, region), set()
    stage_indices: dict[Op, int] = {}
    for op in run.function.ops:
        added = writer.rewritten(op)
        stage_indices.update(dict.fromkeys(added, run.stage_indices[op]))
        if added == [op] and op not in region:
            untouched.add(op)
    checks = edit.error_checks(
        list(stage_indices), run.function.results, lambda op: op in untouched and can_fail(op)
    )
    placed = ((new, index) for op, index in stage_indices.items() for new in (op, checks.get(op)) if new)
    return edited(run, placed)


class _Writer:
    def __init__(self, lengths: SymbolicLengths, crops: Mapping[Op, Window], region: Collection[Op]) -> None:
        self._lengths, self._crops = lengths, crops
        self._spared = {op.outputs[0]: op for op in region}  # the whole results that are no longer made
        self._shapes: dict[Value, Value] = {}
        self._parts: dict[tuple[Op, Value, Window], Value] = {}
        self._stacks: dict[Value, Op] = {}  # the stacks of cropped values
        self._checks: dict[Value, frozenset[object]] = {}  # what a value of the region had to pass
        self._ops: list[Op] = []

    def rewritten(self, op: Op) -> list[Op]:
        self._ops = []
        waits = op.after.union(*(self._checks.get(value, ()) for value in op.inputs))
        if op.outputs and self._spared.get(op.outputs[0]) is op:
            if self._may_clash(op):
                self._shape(op.outputs[0])
            self._checks[op.outputs[0]] = waits | {new.done for new in self._ops if new.type == "Assert"}
            return [*self._ops, op]
        if op in self._crops and op.inputs[0] in self._spared:
            results = [self._part(op, op.inputs[0], self._crops[op])]
            if results[0] in self._stacks:
                self._stacks[op.outputs[0]] = self._stacks[results[0]]
        elif op.type in ("Shape", "ShapeN", "Size") and any(value in self._spared for value in op.inputs):
            results = [self._answer(op, value) for value in op.inputs]
        elif picked := self._picked(op):
            results = picked
        else:
            return [op]
        self._ops.extend(map(edit.identity, results, op.outputs))
        return [replace(o, after=o.after | waits, traceback=o.traceback or op.traceback) for o in self._ops]

    def _write(self, body: Callable[..., tf.Tensor], *operands: Value) -> Value:
        ops, [result] = edit.spliced(lambda *tensors: [body(*tensors)], operands)
        self._ops.extend(replace(op, traceback=None) for op in ops)
        return result

    def _may_clash(self, op: Op) -> bool:
        """Return whether the shapes of its operands could make the op fail."""
        if op.type == "EnsureShape":
            return True
        if op.type in JOINS:
            shapes = [list(self._lengths.shape(value)) for value in data_of(op)]
            for shape in shapes if op.type == "ConcatV2" else ():
                del shape[joined_axis(op)]
            return any(shape != shapes[0] for shape in shapes)
        whole = self._lengths.shape(op.outputs[0])[::-1]
        return op.type in families.BROADCASTING and any(
            size not in (Size(1), full)
            for value in op.inputs
            for size, full in zip(self._lengths.shape(value)[::-1], whole, strict=False)
        )

    def _shape(self, value: Value) -> Value:
        if value not in self._shapes:
            op = self._spared.get(value)
            self._shapes[value] = self._write(tf.shape, value) if op is None else self._shape_of_result(op)
        return self._shapes[value]

    def _shape_of_result(self, op: Op) -> Value:
        operands, checked = data_of(op), self._may_clash(op)
        if op.type in families.UNARY:
            return self._shape(operands[0])
        if op.type not in families.BROADCASTING:
            rule = _ensured_shape if op.type == "EnsureShape" else _joined_shape
            return self._write(functools.partial(rule, op, checked), *map(self._shape, operands))
        whole = self._lengths.shape(op.outputs[0])
        if not checked and (full := [v for v in operands if self._lengths.shape(v) == whole]):
            return self._shape(full[0])
        shape = self._write(
            lambda *shapes: functools.reduce(tf.broadcast_dynamic_shape, shapes), *map(self._shape, operands)
        )
        if checked:
            self._ops.append(edit.keep_alive([shape]))
        return shape

    def _answer(self, query: Op, value: Value) -> Value:
        shape, dtype = self._shape(value), query.outputs[0].dtype
        if query.type == "Size":
            return self._write(lambda sizes: tf.reduce_prod(tf.cast(sizes, dtype)), shape)
        return shape if dtype == shape.dtype else self._write(lambda sizes: tf.cast(sizes, dtype), shape)

    def _part(self, crop: Op, value: Value, window: Window) -> Value:
        if not any(window):
            return value
        if (crop, value, window) not in self._parts:
            op = self._spared.get(value)
            windows = None if op is None else windows_before(op, window, crop, self._lengths)
            self._parts[crop, value, window] = (
                self._cut(crop, value, window)
                if op is None or windows is None
                else self._on_parts(crop, op, window, windows)
            )
        return self._parts[crop, value, window]

    def _cut(self, crop: Op, value: Value, window: Window) -> Value:
        def stretched(values: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
            own = tf.unstack(tf.shape(values))
            sizes = [whole[s.axis] if s and s.stretches else n for s, n in zip(window, own, strict=True)]
            # This copies nothing where the shape stays the same.
            return tf.broadcast_to(values, tf.stack(sizes))

        def cut(values: tf.Tensor, *steering: tf.Tensor) -> tf.Tensor:
            part = _crop_like(crop, window, values, steering)
            part.set_shape(shape)
            return part

        shape = _cropped_shape(value.shape, window)
        if any(span and span.stretches for span in window):
            value = self._write(stretched, value, self._shape(crop.inputs[0]))
        return self._write(cut, value, *crop.inputs[1:])

    def _on_parts(self, crop: Op, op: Op, window: Window, windows: Sequence[Window]) -> Value:
        parts = [self._part(crop, *pair) for pair in zip(data_of(op), windows, strict=True)]
        result = Value(op.outputs[0].dtype, _cropped_shape(op.outputs[0].shape, window))
        if op.type == "EnsureShape":
            self._ops.append(edit.identity(parts[0], result))
            return result
        if op.type in JOINS and (span := window[joined_axis(op)]) is not None:
            self._write(functools.partial(_starts_at_zero, span.position), crop.inputs[1])
        inputs = (*parts, *op.inputs[len(parts) :])
        self._ops.append(replace(op, inputs=inputs, outputs=(result,), done=object()))
        if op.type == "Pack":
            self._stacks[result] = self._ops[-1]
        return result

    def _picked(self, op: Op) -> list[Value]:
        """Return the parts that the op takes from a stack of cropped values, which is then not needed."""
        stack = self._stacks.get(op.inputs[0]) if op.inputs else None
        if stack is None:
            return []
        axis, rank = joined_axis(stack), stack.outputs[0].shape.rank
        if op.type == "Unpack":
            return list(stack.inputs) if op.attr("axis") % rank == axis else []
        if op.type != "StridedSlice" or any(value.constant is None for value in op.inputs[1:]):
            return []
        begin, _, strides = (value.constant.tolist() for value in op.inputs[1:])  # type: ignore[union-attr]
        named = [
            index
            for index in indices_of(op, rank)
            if index.axis is None
            or index.shrinks
            or (index.position is not None and not (index.from_start and index.to_end))
        ]
        if set(strides) != {1} or [(index.axis, index.shrinks) for index in named] != [(axis, True)]:
            return []
        place = begin[named[0].position]
        return [stack.inputs[place]] if -len(stack.inputs) <= place < len(stack.inputs) else []


def _starts_at_zero(position: int, begin: tf.Tensor) -> tf.Tensor:
    require(tf.equal(begin[position], 0), f"Expected begin[{position}] of a slice to be 0")
    return begin


def _ensured_shape(op: Op, _: bool, shape: tf.Tensor) -> tf.Tensor:
    wanted = op.attr("shape")
    sizes = tf.constant([-1 if n is None else n for n in wanted.with_rank(shape.shape[0])], shape.dtype)
    require(tf.equal(shape, sizes) | (sizes < 0), f"A shape is not compatible with expected shape {wanted}")
    return shape


def _joined_shape(op: Op, checked: bool, *shapes: tf.Tensor) -> tf.Tensor:
    axis, first = joined_axis(op), shapes[0]
    concatenates = op.type == "ConcatV2"
    for other in shapes[1:] if checked else ():
        same = tf.equal(first, other)
        if concatenates:
            same |= [position == axis for position in range(first.shape[0])]
        require(same, f"Shapes of all inputs must match in a {'concat' if concatenates else 'stack'}")
    sizes = tf.unstack(first)
    length = tf.add_n([shape[axis] for shape in shapes]) if concatenates else len(shapes)
    return tf.stack([*sizes[:axis], length, *sizes[axis + concatenates :]])


def _cropped_shape(shape: tf.TensorShape, window: Window) -> tf.TensorShape:
    return tf.TensorShape([span.length if span else size for size, span in zip(shape, window, strict=True)])


def _crop_like(op: Op, window: Window, values: tf.Tensor, steering: Sequence[tf.Tensor]) -> tf.Tensor:
    """Apply a window of the crop `op`, whose other operands are `steering`, to `values`."""
    if op.type == "Slice":
        begin, size = (_entries(v, window, whole) for v, whole in zip(steering, (0, -1), strict=True))
        return tf.slice(values, begin, size)
    while window[-1] is None:
        window = window[:-1]
    begin, end, strides = (_entries(v, window, whole) for v, whole in zip(steering, (0, 0, 1), strict=True))
    masks = (sum(is_masked(op, at, span) << i for i, span in enumerate(window)) for at in ("begin", "end"))
    return tf.strided_slice(values, begin, end, strides, *masks)


def _entries(vector: tf.Tensor, window: Window, whole: int) -> tf.Tensor:
    if [span and span.position for span in window] == list(range(vector.shape[0])):
        return vector
    entries = tf.unstack(vector)
    return tf.stack([entries[span.position] if span else tf.constant(whole, vector.dtype) for span in window])

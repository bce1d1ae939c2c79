"""Write a region as one call of XLA, which goes through the columns of long values a tile at a time.

Each list is padded with copies of its last column. That changes no extreme, nor the first place that has it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics.terms import reduced_axes
from tfspeed.compiler.backend.emit import emit, given_tensor
from tfspeed.compiler.ir import Op, Value, edit, families
from tfspeed.compiler.rewriting.pairs.columns import EXTREMES, LEAST_PLAIN, LONG, Columns, Role
from tfspeed.compiler.rewriting.pairs.region import Region
from tfspeed.compiler.rewriting.xla import as_in_tensorflow
from tfspeed.compiler.vectorize.call import Batched, Shared, Stacked, gather_checked, stack
from tfspeed.compiler.vectorize.interpreter import Interpreter

LONGEST_LIST, _TILE = 512, 8
_LARGEST_EMBEDDED = 64  # elements of a constant
# A loop that XLA fuses with one of these takes a number at a time.
_MOVING = families.names("GatherV2 Transpose Pack ConcatV2")
_OWN = "tfspeed."  # starts the types of the extremes, whose NaN is seen to here


def compiled(region: Region, tensors: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Return the region's results, and whether they are right. If they are not, nothing has failed."""
    columns, function = region.columns, region.columns.function
    # What only the other branches read may have any shape, and XLA would compile for each.
    used = {*function.consumers, *function.results, *columns.steering.values()}
    given = {
        value: tensor for value, tensor in zip(function.arguments, tensors, strict=True) if value in used
    }
    renamed = [replace(op, type=_OWN + op.type) if op.type in EXTREMES else op for op in function.ops]
    ops, secret = as_in_tensorflow(renamed, region.tolerances)
    read = dict.fromkeys(value for op in ops for value in op.inputs if value.given)
    passed = [v for v in read if v in secret or v.constant is None or v.constant.size > _LARGEST_EMBEDDED]
    zero = next(value for value in secret if value.dtype == tf.int32 and value.given)

    def in_xla(
        arguments: list[tf.Tensor], shapes: list[tf.Tensor], constants: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        writer = _Tiler(columns, constants[-1])
        for value, tensor in zip(passed, constants, strict=False):
            writer.whole.values[value] = Shared(tf.broadcast_to(tensor, value.shape))
        lengths = iter(shapes)
        for value, tensor in zip(given, arguments, strict=True):
            writer.receive(
                value, tensor, next(lengths) if value in columns.axes else None, value in region.plain
            )
        writer.run(ops)
        results = [writer.result(value) for value in function.results]
        count = len(region.written.results)
        sizes = [writer.lengths[value] for value in function.results if value in columns.axes]
        return [
            *results[:count],
            *sizes,
            functools.reduce(tf.logical_and, [*writer.conditions, *results[count:]]),
        ]

    varying = [tensor for value, tensor in given.items() if value in columns.axes]
    padded = [_of_one_size(tensor, columns.axes.get(value)) for value, tensor in given.items()]
    constants = [given_tensor(_smallest(value)) for value in (*passed, zero)]
    call = tf.function(in_xla, jit_compile=True, autograph=False)
    *results, is_right = call(padded, list(map(tf.shape, varying)), constants)
    count = len(region.written.results)
    sizes = iter(results[count:])
    cut = [
        tensor[(slice(None),) * columns.axes[value] + (slice(next(sizes)),)]
        if value in columns.axes
        else tensor
        for value, tensor in zip(function.results, results[:count], strict=False)
    ]
    return cut, is_right


def _smallest(value: Value) -> Value:
    """Return one number for a constant that only repeats it."""
    array = value.constant
    if array is None or array.tobytes() != array.flat[0].tobytes() * array.size:
        return value
    return Value.of(array.flat[0], value.dtype)


def _of_one_size(tensor: tf.Tensor, axis: int | None) -> tf.Tensor:
    if axis is None:
        return tensor
    padded = tf.pad(tensor, [[0, LONGEST_LIST * (n == axis)] for n in range(tensor.shape.rank)])
    return tf.slice(padded, [0] * tensor.shape.rank, [size or LONGEST_LIST for size in tensor.shape])


@dataclass
class _Tiler:
    columns: Columns
    zero: tf.Tensor  # whose value XLA does not know
    # Short values have all their columns here. Long ones are only made inside a loop.
    whole: Interpreter = field(default_factory=lambda: Interpreter(tf.constant(LONGEST_LIST)))
    lengths: dict[Value, tf.Tensor] = field(default_factory=dict)
    conditions: list[tf.Tensor] = field(default_factory=list)
    held: set[Value] = field(default_factory=set)

    def receive(self, value: Value, tensor: tf.Tensor, shape: tf.Tensor | None, must_be_plain: bool) -> None:
        if must_be_plain:
            bits = tf.bitcast(tensor, f"int{8 * tensor.dtype.size}")
            self.conditions.append(tf.reduce_all((bits == 0) | (tf.abs(tensor) >= LEAST_PLAIN)))
        if shape is None:
            self.whole.values[value] = Shared(tensor)
            return
        axis = self.columns.axes[value]
        self._has_length(value, shape[axis])
        first = tf.transpose(tensor, [axis, *(n for n in range(tensor.shape.rank) if n != axis)])
        self._keep(value, tf.reshape(first, [LONGEST_LIST, *value.shape]))

    def result(self, value: Value) -> tf.Tensor:
        operand, axis = self.whole.operand(value), self.columns.axes.get(value)
        if axis is None:
            return _tensor(operand)
        listed = tf.squeeze(stack(operand, self.whole.size), axis + 1)
        return tf.transpose(listed, [*range(1, axis + 1), 0, *range(axis + 1, value.shape.rank)])

    def run(self, ops: Sequence[Op]) -> None:
        """Add the ops. Those that make something short of a long value wait for as few loops as possible."""
        varying, long = set(self.columns.axes), set[Value]()
        loops: dict[Value, int] = {}  # how many must have run before each value is known
        rounds: dict[int, list[Op]] = {}
        for op in ops:
            role = self.columns.roles.get(op.done, Role.EACH)
            if (
                role is Role.EACH
                and not varying.isdisjoint(op.inputs)
                and op.type not in families.SHAPE_QUERIES
            ):
                varying.update(op.outputs)
            if role is Role.STEERED:
                varying.update(op.outputs)
            if any(value in varying and value.shape.num_elements() >= LONG for value in op.outputs):
                long.update(op.outputs)
            steering = self.columns.steering.get(op.done, op.inputs[0])
            number = max(loops.get(value, 0) for value in (*op.inputs, steering))
            loops.update(dict.fromkeys(op.outputs, number + self._ends_in_a_loop(op, long)))
            rounds.setdefault(number, []).append(op)
        made: list[Op] = []
        for _, group in sorted(rounds.items()):
            for op in group:
                self._follow_lengths(op, varying)
                if not self._ends_in_a_loop(op, long) and long.isdisjoint(op.outputs):
                    self._on_all_columns(op)
            made += [op for op in group if not long.isdisjoint(op.outputs)]
            if ends := [op for op in group if self._ends_in_a_loop(op, long)]:
                needed = edit.ancestry(made, values=[value for op in ends for value in op.inputs])
                self._loop([op for op in made if op in needed], ends)

    def _ends_in_a_loop(self, op: Op, long: set[Value]) -> bool:
        if op.type in families.SHAPE_QUERIES or self._marks_behind(op):
            return False
        return not long.isdisjoint(op.inputs) and long.isdisjoint(op.outputs)

    def _marks_behind(self, op: Op) -> Op | None:
        """Return the one-hot op whose marks the op looks for among the columns, as a forced match does."""
        marks = self.columns.function.producers.get(op.inputs[0])
        if marks is None or marks.type != "OneHot" or self.columns.roles.get(op.done) is not Role.ACROSS:
            return None
        places, _, on, off = marks.inputs
        is_plain = on.constant is not None and off.constant is not None and on.constant > off.constant
        return marks if is_plain and places.shape.num_elements() == 1 and _seeks_largest(op) else None

    def _has_length(self, value: Value, length: tf.Tensor) -> None:
        self.conditions.append((length > 0) & (length <= LONGEST_LIST))
        self.lengths[value] = tf.cast(length, tf.int32)

    def _keep(self, value: Value, columns: tf.Tensor) -> None:
        places = tf.minimum(tf.maximum(self.lengths[value] - 1, 0), tf.range(LONGEST_LIST))
        self.whole.values[value] = Stacked(gather_checked(columns, places, 0, 0))

    def _follow_lengths(self, op: Op, varying: set[Value]) -> None:
        """Note the lengths of the op's results, and the conditions without which it fails or broadcasts."""
        given = list({id(self.lengths[v]): self.lengths[v] for v in op.inputs if v in varying}.values())
        self.conditions += [given[0] == other for other in given[1:]]
        if (steering := self.columns.steering.get(op.done)) is not None:
            asked = tf.cast(_tensor(self.whole.operand(steering)), tf.int64)
            usual = np.asarray(op.inputs[op.type != "Fill"].constant, "int64")
            axis = self.columns.axes[op.outputs[0]]
            if not given:
                self._has_length(op.outputs[0], asked[axis])
                given = [self.lengths[op.outputs[0]]]
                expected = given[0]
            else:
                expected = tf.constant(1) if op.type == "Tile" else given[0]
            fits = asked == tf.where(np.arange(len(usual)) == axis, tf.cast(expected, tf.int64), usual)
            # A reshape may leave one size open.
            wrong = tf.reduce_sum(tf.where(fits, 0, tf.where(asked == -1, 1 + (op.type != "Reshape"), 2)))
            self.conditions.append(wrong < 2)
        self.lengths.update({value: given[0] for value in op.outputs if value in varying})

    def _on_all_columns(self, op: Op) -> None:
        role, whole, source = self.columns.roles.get(op.done, Role.EACH), self.whole, op.inputs[0]
        self._hold(op.inputs if op.type in _MOVING else ())
        if op.type in families.SHAPE_QUERIES:
            sizes = list(source.shape)
            if role is Role.MEASURES:
                sizes[self.columns.axes[source]] = self.lengths[source]
            shape = tf.cast(tf.stack(sizes), op.outputs[0].dtype)
            whole.values[op.outputs[0]] = Shared(shape if op.type == "Shape" else tf.reduce_prod(shape))
        elif role is Role.PICKS:
            places = _tensor(whole.operand(op.inputs[1]))
            limit = tf.cast(self.lengths[source], places.dtype)
            self.conditions.append((tf.reduce_min(places) >= 0) & (tf.reduce_max(places) < limit))
            table = tf.squeeze(stack(whole.operand(source), whole.size), 1)
            whole.values[op.outputs[0]] = Shared(gather_checked(table, places, 0, 0))
        elif marks := self._marks_behind(op):
            # One write for each column, in place of a loop over all pairs. XLA skips a place out of range.
            places = tf.reshape(stack(whole.operand(marks.inputs[0]), whole.size), [-1, 1])
            nowhere = tf.fill([source.shape.num_elements()], LONGEST_LIST)
            first = tf.tensor_scatter_nd_min(nowhere, tf.cast(places, tf.int64), tf.range(LONGEST_LIST))
            best = tf.where(first < LONGEST_LIST, *map(given_tensor, marks.inputs[2:]))
            whole.values[op.outputs[0]] = Shared(_as_result(op, best, first % LONGEST_LIST, []))
        elif role is Role.ACROSS:
            self._found(op, *_extreme(op, stack(whole.operand(source), whole.size), [0]))
        else:
            self.conditions += self._each(op, whole)
        self._hold(op.outputs if op.type in _MOVING else ())

    def _hold(self, values: Sequence[Value]) -> None:
        """Have XLA write out the large ones among these values, and not compute them again in each reader."""
        for value in values:
            operand = self.whole.values.get(value)
            if (
                isinstance(operand, Shared)
                and value.shape.num_elements() >= LONG
                and value not in self.held
                and not value.given
            ):
                self.held.add(value)
                barrier = Op("XlaOptimizationBarrier", (), ()).with_attrs(T=[value.dtype])
                self.whole.values[value] = Shared(emit(barrier, [operand.tensor])[1][0])

    def _each(self, op: Op, interpreter: Interpreter) -> list[tf.Tensor]:
        """Apply an op to each of the interpreter's columns. Return the conditions for that to be right."""
        if op.type.startswith(_OWN):
            operand = interpreter.operand(op.inputs[0])
            extra = isinstance(operand, Stacked)
            axes = [axis + extra for axis in sorted(reduced_axes(op) or ())]
            best, place = _extreme(op, _tensor(operand), axes)
            result = _as_result(op, best, place, [-1] * extra)
            interpreter.values[op.outputs[0]] = Stacked(result) if extra else Shared(result)
            return [_is_ordinary(op, best)]
        divisor = interpreter.operand(op.inputs[-1])
        if (
            op.type in ("Div", "RealDiv", "DivNoNan")
            and op.inputs[1].dtype.is_floating
            and isinstance(divisor, Shared)
            and isinstance(interpreter.operand(op.inputs[0]), Stacked)
        ):
            # XLA would multiply by the reciprocal of a divisor that all columns share.
            bits = tf.bitcast(stack(divisor, interpreter.size), f"int{8 * op.inputs[1].dtype.size}")
            nothing = tf.reshape(
                tf.bitwise.bitwise_and(tf.range(interpreter.size), self.zero), [-1, *[1] * divisor.shape.rank]
            )
            op = replace(op, inputs=(op.inputs[0], Value(op.inputs[1].dtype, op.inputs[1].shape)))
            interpreter.values[op.inputs[1]] = Stacked(
                tf.bitcast(tf.bitwise.bitwise_xor(bits, tf.cast(nothing, bits.dtype)), op.inputs[1].dtype)
            )
        interpreter.run(op)
        return []

    def _found(self, op: Op, best: tf.Tensor, place: tf.Tensor) -> None:
        self.conditions.append(_is_ordinary(op, best))
        self.whole.values[op.outputs[0]] = Shared(_as_result(op, best, place, []))

    def _loop(self, long: Sequence[Op], ends: Sequence[Op]) -> None:
        across = [op for op in ends if self.columns.roles.get(op.done) is Role.ACROSS]
        listed = [value for op in ends if op not in across for value in op.outputs]
        count, *others = (
            self.lengths[op.inputs[families.DATA_OPERANDS.get(op.type, families.FIRST)][0]] for op in ends
        )
        self.conditions += [count == other for other in others]
        read = edit.needed_from_outside([*long, *ends], ())

        def one(
            start: tf.Tensor, is_right: tf.Tensor, found: list[list[tf.Tensor]], lists: list[tf.Tensor]
        ) -> tuple[object, ...]:
            values: dict[Value, Batched] = dict(self.whole.values)
            for value in read:
                if isinstance(operand := values[value], Stacked):
                    corner = tf.stack([start, *[0] * value.shape.rank])
                    values[value] = Stacked(tf.slice(operand.tensor, corner, [_TILE, *value.shape]))
            tile = Interpreter(tf.constant(_TILE), values=values)
            conditions = [c for op in (*long, *ends) if op not in across for c in self._each(op, tile)]
            extremes = (_extreme(op, stack(tile.operand(op.inputs[0]), tile.size), [0]) for op in across)
            found = [
                _better(op, old, best, place + start)
                for op, old, (best, place) in zip(across, found, extremes, strict=True)
            ]
            lists = [
                tf.tensor_scatter_nd_update(
                    old, [[start // _TILE]], stack(tile.operand(value), tile.size)[None]
                )
                for old, value in zip(lists, listed, strict=True)
            ]
            return start + _TILE, functools.reduce(tf.logical_and, conditions, is_right), found, lists

        nothing = [
            [tf.fill(op.inputs[0].shape, _worst(op)), tf.zeros(op.inputs[0].shape, tf.int32)] for op in across
        ]
        blank = [tf.zeros([LONGEST_LIST // _TILE, _TILE, *value.shape], value.dtype) for value in listed]
        limit = tf.minimum(count, LONGEST_LIST)
        _, is_right, found, lists = tf.while_loop(
            lambda start, *_: start < limit, one, (0, True, nothing, blank)
        )
        self.conditions.append(is_right)
        for op, (best, place) in zip(across, found, strict=True):
            self._found(op, best, place)
        for value, tiles in zip(listed, lists, strict=True):
            self._keep(value, tf.reshape(tiles, [LONGEST_LIST, *value.shape]))


def _tensor(operand: Batched) -> tf.Tensor:
    assert isinstance(operand, Shared | Stacked)
    return operand.tensor


def _seeks_largest(op: Op) -> bool:
    return op.type.endswith(("Max", "Any"))


def _compared_as(op: Op) -> tf.DType:
    return tf.float32 if op.inputs[0].dtype == tf.bool else op.inputs[0].dtype


def _worst(op: Op) -> tf.Tensor:
    dtype = _compared_as(op)
    return tf.constant(dtype.min if _seeks_largest(op) else dtype.max, dtype)


def _extreme(op: Op, numbers: tf.Tensor, axes: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the extreme along the axes, and its first place along the first. NaN counts as infinite."""
    numbers, largest = tf.cast(numbers, _compared_as(op)), _seeks_largest(op)
    if op.inputs[0].dtype.is_floating:
        numbers = tf.where(
            tf.math.is_nan(numbers), tf.constant(np.inf if largest else -np.inf, numbers.dtype), numbers
        )
    best = (tf.reduce_max if largest else tf.reduce_min)(numbers, axes, keepdims=True)
    if "Arg" not in op.type:
        return tf.squeeze(best, axes), tf.squeeze(tf.zeros_like(best, tf.int32), axes)
    # XLA's own argmax takes one number at a time, and these two reductions do not.
    places = tf.cast(tf.range(tf.shape(numbers)[axes[0]]), tf.float32)
    places = tf.reshape(places, [-1, *[1] * (numbers.shape.rank - axes[0] - 1)])
    first = tf.reduce_min(tf.where(numbers == best, places, float(1 << 24)), axes)
    return tf.squeeze(best, axes), tf.cast(first, tf.int32)


def _better(op: Op, old: Sequence[tf.Tensor], new: tf.Tensor, new_place: tf.Tensor) -> list[tf.Tensor]:
    best, place = old
    wins = new > best if _seeks_largest(op) else new < best
    return [tf.where(wins, new, best), tf.where(wins, new_place, place) if "Arg" in op.type else place]


def _is_ordinary(op: Op, best: tf.Tensor) -> tf.Tensor:
    """Return whether no extreme is NaN, or so large that TensorFlow's kernel could pass it over."""
    return (
        tf.reduce_max(tf.abs(best)) < best.dtype.max if op.inputs[0].dtype.is_floating else tf.constant(True)
    )


def _as_result(op: Op, best: tf.Tensor, place: tf.Tensor, batch: Sequence[int]) -> tf.Tensor:
    [result] = op.outputs
    return tf.reshape(tf.cast(place if "Arg" in op.type else best, result.dtype), [*batch, *result.shape])

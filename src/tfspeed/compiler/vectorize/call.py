"""Define what a batching rule is given and returns, and the helpers that rules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfspeed.compiler.backend.emit import emit, given_tensor, in_turn
from tfspeed.compiler.ir.ops import CHECKED, Function, Op, Value
from tfspeed.refusal import Refusal


def unbatchable(reason: str) -> Refusal:
    """Return the refusal of a rule that does not cover this use of its op. `reason` follows "because"."""
    return Refusal("unbatchable", reason)


@dataclass(frozen=True, eq=False)
class Shared:
    """A value that is the same for every example, and so has no batch axis."""

    source: Value | tf.Tensor

    @property
    def tensor(self) -> tf.Tensor:
        return given_tensor(self.source) if isinstance(self.source, Value) else self.source

    @property
    def shape(self) -> tf.TensorShape:
        return self.source.shape


@dataclass(frozen=True, eq=False)
class Stacked:
    """A tensor with one value for each example along axis 0. An example's shape is known in full."""

    tensor: tf.Tensor

    @property
    def shape(self) -> tf.TensorShape:
        return self.tensor.shape[1:]


@dataclass(frozen=True, eq=False)
class RaggedBatch:
    """Values that differ in length between examples, joined along their first axis. Each is a *row*."""

    values: tf.Tensor
    lengths: tf.Tensor  # int32, one for each example

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape([None]).concatenate(self.values.shape[1:])


Batched = Shared | Stacked | RaggedBatch
# A bare tensor stands for Stacked.
Result: TypeAlias = Batched | tf.Tensor | Sequence[Batched | tf.Tensor]


@dataclass(frozen=True)
class Call:
    """Holds one op of a per-example function, with its operands for the whole batch."""

    op: Op
    operands: tuple[Batched, ...]
    size: tf.Tensor  # the number of examples: int32, at least 1
    # Batches a branch of the op: (function, operands, size) -> results.
    batch_body: Callable[[Function, Sequence[Batched], tf.Tensor], list[Batched]]

    def is_shared(self, index: int) -> bool:
        return isinstance(self.operands[index], Shared)

    def shape(self, index: int) -> list[int]:
        """Return the shape that an operand has for one example."""
        return _known(self.operands[index].shape)

    def rank(self, index: int) -> int:
        if (rank := self.operands[index].shape.rank) is None:
            raise unbatchable("the rank of an operand is not known")
        return int(rank)

    def result_shape(self, index: int = 0) -> list[int]:
        """Return the shape that an output has for one example."""
        return _known(self.op.outputs[index].shape)

    def known(self, index: int) -> np.ndarray | None:
        """Return an operand's value if it is a constant, and else None."""
        operand = self.operands[index]
        if isinstance(operand, Shared) and isinstance(operand.source, Value):
            return operand.source.constant
        return None

    def constant(self, index: int) -> np.ndarray:
        if (value := self.known(index)) is None:
            raise unbatchable("a size or an axis is not a constant")
        return value

    def axis(self, index: int, of: int = 0) -> int:
        """Return the constant operand `index` as an axis, counted from 0, of one example's operand `of`."""
        return int(self.axes(index, of).item())

    def axes(self, index: int, of: int = 0) -> np.ndarray:
        """Do as `axis` for any number of axes. One past either end must not become the batch axis."""
        axes, rank = self.constant(index), max(self.rank(of), 1)
        if np.any((axes < -rank) | (axes >= rank)):
            raise unbatchable("an axis is out of range")
        return np.asarray(axes % rank)

    def shared(self, index: int) -> tf.Tensor:
        operand = self.operands[index]
        if not isinstance(operand, Shared):
            raise unbatchable("a parameter differs from one example to the next")
        return operand.tensor

    def parameters(self, start: int = 1) -> list[tf.Tensor]:
        """Return the operands from `start` on, which all examples must share."""
        return [self.shared(index) for index in range(start, len(self.operands))]

    def stacked(self, index: int) -> tf.Tensor:
        """Return an operand with a batch axis. A shared one is repeated."""
        return stack(self.operands[index], self.size)

    def aligned(self, index: int, rank: int) -> tf.Tensor:
        """Return an operand that broadcasts in a batch as it does in an example of the given rank."""
        if self.is_shared(index):
            return self.shared(index)
        return each_reshaped(self.stacked(index), [1] * (rank - self.rank(index)) + self.shape(index))

    def emit(self, *inputs: Any, **attrs: Any) -> list[tf.Tensor]:
        """Emit the same op on other inputs. Python values take the type of the operand that they replace."""
        tensors = [
            given if tf.is_tensor(given) else tf.constant(given, value.dtype)
            for given, value in zip(inputs, self.op.inputs, strict=True)
        ]
        return emit(self.op.with_attrs(**attrs), tensors)[1]


Rule = Callable[[Call], Result]


def _known(shape: tf.TensorShape) -> list[int]:
    if not shape.is_fully_defined():
        raise unbatchable("a shape differs from one example to the next, or is not known")
    return list(shape.as_list())


def stack(operand: Batched, size: tf.Tensor) -> tf.Tensor:
    if isinstance(operand, Stacked):
        return operand.tensor
    shape = _known(operand.shape)
    assert isinstance(operand, Shared)
    if operand.source.dtype in (tf.variant, tf.resource):
        raise unbatchable("a handle cannot be repeated")
    return tf.broadcast_to(operand.tensor, tf.stack([size, *shape]))


def each_reshaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Give each example of a batch this shape."""
    if tensor.shape[1:].is_fully_defined() and tensor.shape[1:].as_list() == list(shape):
        return tensor
    # -1 cannot stand for the batch beside a zero.
    return tf.reshape(tensor, [tf.shape(tensor)[0] if 0 in shape else -1, *shape])


def require(condition: tf.Tensor, message: str) -> None:
    """Raise InvalidArgumentError, as the op did for one example, unless all of `condition` holds."""
    tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])


def gather_checked(values: tf.Tensor, indices: tf.Tensor, axis: int, batch_dims: int) -> tf.Tensor:
    """Gather by indices that are known to be in range, which spares XLA's version a check."""
    result = Value(values.dtype, tf.TensorShape(None))
    op = Op("GatherV2", (), (result,)).with_attrs(
        Tparams=values.dtype, Tindices=indices.dtype, Taxis=tf.int32, batch_dims=batch_dims, **{CHECKED: True}
    )
    return emit(op, [values, indices, tf.constant(axis)])[1][0]


def loop_over_examples(call: Call) -> list[tf.Tensor]:
    """As the last resort, call the op once for each example, in order, inside the batch."""
    op = call.op
    if not op.outputs or any(not v.static or v.dtype in (tf.variant, tf.resource) for v in op.outputs):
        raise unbatchable("its results cannot be stacked")
    operands = [call.shared(i) if call.is_shared(i) else call.stacked(i) for i in range(len(op.inputs))]

    def one(index: tf.Tensor) -> list[tf.Tensor]:
        return emit(op, [t if call.is_shared(i) else tf.gather(t, index) for i, t in enumerate(operands)])[1]

    return in_turn(call.size, one, op.outputs)

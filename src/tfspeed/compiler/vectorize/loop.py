"""The last resort: call an op once for each example, in order, inside the batch."""

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit, in_turn
from tfspeed.compiler.vectorize.call import Call, unbatchable


def loop_over_examples(call: Call) -> list[tf.Tensor]:
    op = call.op
    if not op.outputs or any(not v.static or v.dtype in (tf.variant, tf.resource) for v in op.outputs):
        raise unbatchable("its results cannot be stacked")
    operands = [call.shared(i) if call.is_shared(i) else call.stacked(i) for i in range(len(op.inputs))]

    def one(index: tf.Tensor) -> list[tf.Tensor]:
        return emit(op, [t if call.is_shared(i) else tf.gather(t, index) for i, t in enumerate(operands)])[1]

    return in_turn(call.size, one, op.outputs)

"""A cache: a batch of examples is one look-up and one gather."""

from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit, given_tensor, replay
from tfspeed.compiler.frontend.read import trace
from tfspeed.compiler.ir.ops import CACHED
from tfspeed.compiler.vectorize.call import Call, Result, Rule, Stacked, stack, unbatchable
from tfspeed.refusal import Refusal
from tfspeed.runtime.cache.store import store_of


def look_up_batch(call: Call) -> Result:
    if CACHED not in call.op.attrs:
        raise unbatchable("it is compiled by XLA as a whole")
    store = store_of(call.op)
    if not store.stacks:
        raise unbatchable("what it holds is large or varies in shape")
    body = store.plan.body

    def on_batch(*values: tf.Tensor) -> list[tf.Tensor]:
        size = tf.shape(values[0])[0]
        return [stack(result, size) for result in call.batch_body(body, list(map(Stacked, values)), size)]

    def batched(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return replay(trace(on_batch, list(map(tf.TensorSpec.from_tensor, values))), values)

    try:
        op = store.for_batch(batched)
    except Refusal:
        op = store.for_batch(None)
    count = len(body.arguments)
    return emit(op, [*map(call.stacked, range(count)), *map(given_tensor, op.inputs[count:])])[1]


RULES: dict[str, Rule] = {"StatefulPartitionedCall": look_up_batch}

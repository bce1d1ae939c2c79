"""Batch a look-up in a cache: a batch of examples is one look-up and one gather."""

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir.allocations import CacheCall, CacheSpec
from tfspeed.compiler.ir.ops import Function, Value, cache_op
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.ir.stages import stacked_spec
from tfspeed.compiler.vectorize.call import Call, Result, Rule, Stacked, stack, unbatchable
from tfspeed.refusal import Refusal


def look_up_batch(call: Call) -> Result:
    if (cache := call.op.cache) is None:
        raise unbatchable("it is compiled by XLA as a whole")
    if cache.row_bytes is None:
        raise unbatchable("what it holds is large or varies in shape")
    results = [Value(v.dtype, tf.TensorShape([None, *v.shape])) for v in cache.body.results]
    op = cache_op(CacheCall(cache, True, _batched_body(call, cache)), (), results)
    return emit(op, [call.stacked(position) for position in range(len(call.operands))])[1]


def _batched_body(call: Call, cache: CacheSpec) -> Function | None:
    def on_batch(*values: tf.Tensor) -> list[tf.Tensor]:
        size = tf.shape(values[0])[0]
        return [stack(part, size) for part in call.batch_body(cache.body, list(map(Stacked, values)), size)]

    if cache.on_disk or any(op.type == "ReadFile" for op in cache.body.ops):
        return None  # Files are read one by one.
    try:
        return trace(on_batch, stacked_spec(tuple(value.spec for value in cache.body.arguments)))
    except Refusal:
        return None


RULES: dict[str, Rule] = {"StatefulPartitionedCall": look_up_batch}

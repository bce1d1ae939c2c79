"""Batch look-ups in tables and caches. Keys are independent, so a batch of them is only a longer list."""

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir.ops import CacheCall, CacheSpec, Function, Value, cache_op
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.ir.stages import stacked_spec
from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, Stacked, stack, unbatchable
from tfspeed.internals.graph import resources
from tfspeed.refusal import Refusal


def look_up_in_cache(call: Call) -> Result:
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


def look_up_in_table(call: Call) -> Result:
    table, keys, default = call.shared(0), call.operands[1], call.shared(2)
    handle = call.op.inputs[0].captured
    if handle is None:
        raise unbatchable("it is not known which table it reads")
    static = resources.is_static_table(handle)
    value_shape = [] if static else _value_shape(handle, call.op.inputs[1].dtype, default)
    # A mutable table may take a default for each key, and one kind takes only a flat list of keys.
    if call.shape(2) != value_shape or (not static and call.rank(1) > 1):
        raise unbatchable("it looks up a matrix of keys in a mutable table, or has a default for each key")
    listed = keys.values if isinstance(keys, RaggedBatch) else call.stacked(1)
    flat = listed if static or listed.shape.rank == 1 else tf.reshape(listed, [-1])
    [found] = call.emit(table, flat, default)
    found.set_shape(flat.shape.concatenate(value_shape))
    if isinstance(keys, RaggedBatch):
        return RaggedBatch(found, keys.lengths)
    return found if flat is listed else tf.reshape(found, [call.size, *call.shape(1), *value_shape])


def _value_shape(handle: tf.Tensor, key_type: tf.DType, default: tf.Tensor) -> list[int]:
    """Find the shape of a table's values, which the graph does not record, by looking up no keys."""
    if default.shape.is_fully_defined():
        with tf.init_scope():
            keys, filler = tf.zeros([0], key_type), tf.zeros(default.shape, default.dtype)
            try:
                found = tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=keys, default_value=filler)
                return list(found.shape[1:])
            except tf.errors.OpError:
                pass
    raise unbatchable("the keys of its table are vectors, or its default does not fit")


ROW_RULES = {"LookupTableFindV2": look_up_in_table}
RULES = {**ROW_RULES, "StatefulPartitionedCall": look_up_in_cache}

"""Batch a conditional that gives rows. Each branch runs on its own examples only, in their order."""

import tensorflow as tf

from tfspeed.compiler.canonicalize.simplify import branches_of
from tfspeed.compiler.ir import Effect, Function, Value, effect_of
from tfspeed.compiler.vectorize.call import Batched, Call, RaggedBatch, Result, stack, unbatchable
from tfspeed.compiler.vectorize.ragged import layout


def branch_to_rows(call: Call) -> Result:
    op = call.op
    if "then_branch" not in op.functions or call.rank(0) or op.inputs[0].dtype != tf.bool:
        raise unbatchable("it gives values of varying length, and its condition is not one truth value")
    if effect_of(op) & Effect.SEED_STATE or not all(
        layout.is_row(v) or layout.is_dense(v) for v in op.outputs
    ):
        raise unbatchable("it moves a random layer's seed on, or gives a value that cannot be stacked")
    groups = tf.dynamic_partition(tf.range(call.size), tf.cast(call.stacked(0), tf.int32), 2)
    parts = [_on_some(call, branch, group) for branch, group in zip(branches_of(op), groups, strict=True)]
    places = tf.math.invert_permutation(tf.concat(groups, axis=0))
    joined = (tf.concat(pair, axis=0) for pair in zip(*parts, strict=True))
    return [
        tf.gather(next(joined), places)
        if value.static
        else layout.select_rows(RaggedBatch(next(joined), next(joined)), places)
        for value in op.outputs
    ]


def _on_some(call: Call, branch: Function, examples: tf.Tensor) -> list[tf.Tensor]:
    """Return the branch's results for these examples. A row stands as its values and its lengths."""
    count, outputs = tf.size(examples), call.op.outputs

    def flat(result: Batched, value: Value) -> list[tf.Tensor]:
        if not (result.shape if value.static else result.shape[1:]).is_subtype_of(
            value.shape[not value.static :]
        ):
            raise unbatchable("its branches give different shapes")
        if value.static:
            return [stack(result, count)]
        rows = layout.as_rows(result, count)
        return [rows.values, rows.lengths]

    def some() -> list[tf.Tensor]:
        operands = [layout.of_examples(operand, examples) for operand in call.operands[1:]]
        results = call.batch_body(branch, operands, count)
        return [tensor for pair in zip(results, outputs, strict=True) for tensor in flat(*pair)]

    def none() -> list[tf.Tensor]:
        empty = ([tf.zeros([0, *v.shape[not v.static :]], v.dtype), tf.zeros([0], tf.int32)] for v in outputs)
        return [t for v, pair in zip(outputs, empty, strict=True) for t in pair[: 1 if v.static else 2]]

    return list(tf.nest.flatten(tf.cond(count > 0, some, none)))

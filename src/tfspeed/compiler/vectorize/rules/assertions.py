"""Batch assertions: a batch fails if any of its examples would."""

import tensorflow as tf

from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, Stacked, each_reshaped
from tfspeed.compiler.vectorize.rules.elementwise import same_op


def assert_all(call: Call) -> Result:
    """Assert for all examples at once, and show the values of the first one that fails."""
    if call.is_shared(0) and call.op.attr("summarize") == 0:
        # It shows nothing, and is there to have its operands computed.
        return call.emit(*(o.values if isinstance(o, RaggedBatch) else o.tensor for o in call.operands))
    holds = each_reshaped(call.stacked(0), [])
    first_failure = tf.argmin(tf.cast(holds, tf.int32))
    shown = []
    for operand in call.operands[1:]:
        if isinstance(operand, RaggedBatch):
            shown.append(operand.values)
        else:
            shown.append(operand.tensor[first_failure] if isinstance(operand, Stacked) else operand.tensor)
    return call.emit(tf.reduce_all(holds), *shown)


RULES = {"Assert": assert_all, "CheckNumerics": same_op, "CheckNumericsV2": same_op}

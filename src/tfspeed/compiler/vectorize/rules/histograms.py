"""Batch a histogram of whole numbers, as equalizing a picture takes of each channel."""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.call import Call, Result, each_reshaped, gather_checked, unbatchable
from tfspeed.internals.graph import graphs

_WIDEST_RANGE = 1 << 16


def count_in_bins(call: Call) -> Result:
    """Look each number's bin up in a table that the kernel has filled, and count a row for each example."""
    ends, bins, dtype = call.constant(1), call.constant(2), call.op.inputs[0].dtype
    is_usual = dtype.is_integer and ends.shape == (2,) and not bins.ndim and 0 not in call.shape(0)
    if not (is_usual and bins > 0 and 0 <= ends[0] < ends[1] <= _WIDEST_RANGE):
        raise unbatchable("it does not count whole numbers in a short range from zero on")
    low, high = ends.tolist()
    # The bins rise with the numbers, so one count of all of them tells where each goes.
    operands = [(np.arange(low, high + 1), dtype), (ends, dtype), (bins, tf.int32)]
    [widths] = graphs.run_kernel(call.op.type, operands, call.op.attrs, 1)
    table = np.repeat(np.arange(int(bins), dtype="int32"), widths)
    numbers = each_reshaped(call.stacked(0), [int(np.prod(call.shape(0)))])
    places = tf.cast(tf.minimum(tf.maximum(numbers, low), high), tf.int32)
    if low or not np.array_equal(table, np.arange(len(table))):
        places = gather_checked(tf.constant(np.pad(table, (low, 0))), places, 0, 0)
    return tf.raw_ops.DenseBincount(
        input=places, size=int(bins), weights=tf.zeros([0], call.op.outputs[0].dtype)
    )


RULES = {"HistogramFixedWidth": count_in_bins}

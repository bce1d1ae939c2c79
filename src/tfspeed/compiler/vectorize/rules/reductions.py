"""Batch the ops that work along axes: reductions, scans and sorting."""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.vectorize.call import Call, Result, each_reshaped, unbatchable
from tfspeed.compiler.vectorize.rules.elementwise import same_op


def along_axes_of_each_example(call: Call) -> Result:
    """Work along the same axes of each example, never across examples."""
    if call.rank(0) == 0 and call.constant(1).size:
        raise unbatchable("an axis is out of range")
    return call.emit(call.stacked(0), call.axes(1) + 1)


def search_sorted(call: Call) -> Result:
    """Batch LowerBound and UpperBound, which pair the rows of two matrices."""
    if call.is_shared(0) and call.shape(0)[0] == 1:
        found = call.emit(call.shared(0), tf.reshape(call.stacked(1), [1, -1]))
    else:
        found = call.emit(*(tf.reshape(call.stacked(i), [-1, call.shape(i)[1]]) for i in range(2)))
    return tf.reshape(found[0], [call.size, *call.shape(1)])


def half_sum_of_squares(call: Call) -> Result:
    values = each_reshaped(call.stacked(0), [int(np.prod(call.shape(0)))])
    return tf.reduce_sum(tf.square(values), axis=1) / 2


RULES = {
    **dict.fromkeys(
        families.REDUCTIONS | {"ArgMax", "ArgMin", "Cumsum", "Cumprod", "CumulativeLogsumexp", "ReverseV2"},
        along_axes_of_each_example,
    ),
    **dict.fromkeys(("TopKV2", "NthElement"), same_op),
    **dict.fromkeys(("LowerBound", "UpperBound"), search_sorted),
    "L2Loss": half_sum_of_squares,
}

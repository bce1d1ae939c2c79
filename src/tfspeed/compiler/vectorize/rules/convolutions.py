"""Batch the ops that slide a window over an image or a signal."""

import math

import tensorflow as tf

from tfspeed.compiler.ir.families import names
from tfspeed.compiler.vectorize.call import Call, Result, each_reshaped, unbatchable
from tfspeed.compiler.vectorize.rules.shapes import merged, on_merged_first_axis, unmerged


def convolve_each_channel(call: Call) -> Result:
    """Batch a depthwise convolution. Examples with their own kernels, as in a blur, become channels."""
    if call.is_shared(1):
        return on_merged_first_axis(call)
    if call.op.attr("data_format") != b"NHWC" or 0 in call.shape(0) + call.shape(1):
        raise unbatchable("its kernel differs from one example to the next")
    images = tf.reshape(tf.transpose(call.stacked(0), [1, 2, 3, 0, 4]), [*call.shape(0)[:3], -1])
    height, width, _, multiplier = call.shape(1)
    kernels = tf.reshape(tf.transpose(call.stacked(1), [1, 2, 0, 3, 4]), [height, width, -1, multiplier])
    *plane, channels = call.result_shape()
    [result] = call.emit(images, kernels)
    return tf.transpose(tf.reshape(result, [*plane, call.size, channels]), [3, 0, 1, 2, 4])


def pool(call: Call) -> Result:
    if call.op.attr("ksize")[0] != 1 or call.op.attr("strides")[0] != 1:
        raise unbatchable("its window spans several images")
    return on_merged_first_axis(call)


def space_to_batch(call: Call) -> Result:
    """Batch the op that starts a dilated convolution. Its result is ordered by place in the block first."""
    places = math.prod(call.constant(1).tolist())
    [result] = call.emit(merged(call, 0), call.shared(1), call.shared(2))
    by_place = tf.reshape(result, [places, call.size, math.prod(call.result_shape()) // places])
    return unmerged(call, [tf.transpose(by_place, [1, 0, 2])])


def batch_to_space(call: Call) -> Result:
    places = math.prod(call.constant(1).tolist())
    by_example = each_reshaped(call.stacked(0), [places, math.prod(call.shape(0)) // places])
    blocks = tf.reshape(tf.transpose(by_example, [1, 0, 2]), [-1, *call.shape(0)[1:]])
    return unmerged(call, call.emit(blocks, call.shared(1), call.shared(2)))


RULES = {
    **dict.fromkeys(
        names("Conv2D Conv3D Dilation2D ExtractImagePatches ExtractVolumePatches LRN"), on_merged_first_axis
    ),
    **dict.fromkeys(names("MaxPool MaxPool3D AvgPool AvgPool3D"), pool),
    "DepthwiseConv2dNative": convolve_each_channel,
    "SpaceToBatchND": space_to_batch,
    "BatchToSpaceND": batch_to_space,
}

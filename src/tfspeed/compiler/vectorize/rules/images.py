"""Batch the ops that resample images, adjust their colours, or slide a window over an image or a signal.

Flips, crops and pads are made of array ops.
"""

import functools
import math

import tensorflow as tf

from tfspeed.compiler.ir.families import names
from tfspeed.compiler.vectorize.call import Call, Result, each_reshaped, loop_over_examples, unbatchable
from tfspeed.compiler.vectorize.pixels.colours import changed_colours
from tfspeed.compiler.vectorize.pixels.form import Use
from tfspeed.compiler.vectorize.rules.elementwise import same_op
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


def transform_each_image(call: Call) -> Result:
    """Batch a projective transform, which takes one matrix for all of its images, or one for each."""
    images = call.shape(0)[0]
    if call.shape(1) not in ([1, 8], [images, 8]):
        raise unbatchable("its transforms do not fit its images")
    transforms = tf.reshape(tf.broadcast_to(call.stacked(1), [call.size, images, 8]), [-1, 8])
    return unmerged(call, call.emit(merged(call, 0), transforms, *call.parameters(2)))


def crop_and_resize(call: Call) -> Result:
    if call.is_shared(0):
        return unmerged(call, call.emit(call.shared(0), merged(call, 1), merged(call, 2), call.shared(3)))
    images, chosen = call.shape(0)[0], call.stacked(2)
    # An index out of range must stay out of range, and not pick another example's image.
    inside = (chosen >= 0) & (chosen < images)
    chosen = tf.where(inside, chosen + tf.range(call.size)[:, tf.newaxis] * images, -1)
    crops = call.emit(merged(call, 0), merged(call, 1), tf.reshape(chosen, [-1]), call.shared(3))
    return unmerged(call, crops)


def adjust_contrast(call: Call) -> Result:
    """Apply each example's own factor. A factor of 0 gives the kernel's means, so this is bit-exact."""
    if call.is_shared(1):
        return same_op(call)
    images = call.stacked(0)
    [means] = call.emit(images, 0)
    return means + call.aligned(1, call.rank(0)) * (images - means)


def adjust_in_hsv(call: Call) -> Result:
    """Adjust hue or saturation. The kernels take only one amount, so examples with their own need a form."""
    if call.is_shared(1):
        return same_op(call)
    in_a_loop = functools.partial(loop_over_examples, call)
    result = (
        changed_colours(Use(call.op, in_a_loop), call.stacked(0), call.stacked(1))
        if call.rank(0) > 2
        else None
    )
    return in_a_loop() if result is None else result


_RESIZES = names("ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea ScaleAndTranslate")
_WINDOWS = names("Conv2D Conv3D Dilation2D ExtractImagePatches ExtractVolumePatches LRN")
RULES = {
    **dict.fromkeys(_RESIZES | _WINDOWS, on_merged_first_axis),
    **dict.fromkeys(names("ImageProjectiveTransformV2 ImageProjectiveTransformV3"), transform_each_image),
    "CropAndResize": crop_and_resize,
    **dict.fromkeys(("RGBToHSV", "HSVToRGB"), same_op),
    **dict.fromkeys(("AdjustHue", "AdjustSaturation"), adjust_in_hsv),
    "AdjustContrastv2": adjust_contrast,
    **dict.fromkeys(names("MaxPool MaxPool3D AvgPool AvgPool3D"), pool),
    "DepthwiseConv2dNative": convolve_each_channel,
    "SpaceToBatchND": space_to_batch,
    "BatchToSpaceND": batch_to_space,
}

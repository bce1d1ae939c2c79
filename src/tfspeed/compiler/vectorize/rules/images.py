"""Batch the ops that resample images or adjust colours. Flips, crops and pads are made of array ops."""

import tensorflow as tf

from tfspeed.compiler.ir.families import names
from tfspeed.compiler.vectorize.call import Call, Result, loop_over_examples, unbatchable
from tfspeed.compiler.vectorize.rules.elementwise import same_op
from tfspeed.compiler.vectorize.rules.shapes import merged, on_merged_first_axis, unmerged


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
    """Adjust hue or saturation, in a loop if each example has its own factor: the kernels take only one."""
    # Written out, they differ from the kernels: integer images come out a level off here and there, and the
    # saturation kernel turns a red pixel grey where its blue is a last bit above its green.
    return same_op(call) if call.is_shared(1) else loop_over_examples(call)


_RESIZES = names("ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea ScaleAndTranslate")
RULES = {
    **dict.fromkeys(_RESIZES, on_merged_first_axis),
    **dict.fromkeys(names("ImageProjectiveTransformV2 ImageProjectiveTransformV3"), transform_each_image),
    "CropAndResize": crop_and_resize,
    **dict.fromkeys(("RGBToHSV", "HSVToRGB"), same_op),
    **dict.fromkeys(("AdjustHue", "AdjustSaturation"), adjust_in_hsv),
    "AdjustContrastv2": adjust_contrast,
}

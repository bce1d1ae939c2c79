"""Ops that resample images. Flips, crops and pads are made of array ops."""

import tensorflow as tf

from tfspeed.compiler.ir.families import names
from tfspeed.compiler.vectorize.call import Call, Result, Rule, unbatchable
from tfspeed.compiler.vectorize.rules.shapes import merged, on_merged_first_axis, unmerged


def transform_each_image(call: Call) -> Result:
    """A projective transform takes one matrix for all of its images, or one for each."""
    images = call.shape(0)[0]
    if call.shape(1) not in ([1, 8], [images, 8]):
        raise unbatchable("its transforms do not fit its images")
    transforms = tf.reshape(tf.broadcast_to(call.stacked(1), [call.size, images, 8]), [-1, 8])
    parameters = map(call.shared, range(2, len(call.operands)))
    return unmerged(call, call.emit(merged(call, 0), transforms, *parameters))


def crop_and_resize(call: Call) -> Result:
    if call.is_shared(0):
        return unmerged(call, call.emit(call.shared(0), merged(call, 1), merged(call, 2), call.shared(3)))
    images, chosen = call.shape(0)[0], call.stacked(2)
    # An index out of range must stay out of range, and not pick another example's image.
    inside = (chosen >= 0) & (chosen < images)
    chosen = tf.where(inside, chosen + tf.range(call.size)[:, tf.newaxis] * images, -1)
    return unmerged(
        call, call.emit(merged(call, 0), merged(call, 1), tf.reshape(chosen, [-1]), call.shared(3))
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        names("ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea ScaleAndTranslate"),
        on_merged_first_axis,
    ),
    **dict.fromkeys(names("ImageProjectiveTransformV2 ImageProjectiveTransformV3"), transform_each_image),
    "CropAndResize": crop_and_resize,
}

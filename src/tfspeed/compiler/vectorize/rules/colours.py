"""Colour adjustments. Their kernels take one factor for all the images that they are given."""

from tfspeed.compiler.vectorize.call import Call, Result, Rule
from tfspeed.compiler.vectorize.loop import loop_over_examples
from tfspeed.compiler.vectorize.rules.elementwise import same_op


def adjust_contrast(call: Call) -> Result:
    """A factor of 0 gives the kernel's own means, and so this equals the kernel to the last bit."""
    if call.is_shared(1):
        return same_op(call)
    images = call.stacked(0)
    [means] = call.emit(images, 0)
    return means + call.aligned(1, call.rank(0)) * (images - means)


def adjust_in_hsv(call: Call) -> Result:
    """Written out, these are not the kernels: integer images come out a level off here and there, and the
    saturation kernel turns a red pixel grey where its blue is a last bit above its green.
    """
    return same_op(call) if call.is_shared(1) else loop_over_examples(call)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("RGBToHSV", "HSVToRGB"), same_op),
    **dict.fromkeys(("AdjustHue", "AdjustSaturation"), adjust_in_hsv),
    "AdjustContrastv2": adjust_contrast,
}

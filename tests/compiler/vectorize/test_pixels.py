import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, has_loop, noise, whole
from support.pipelines import apply, parts, slices

from tfspeed.compiler.ir import walk
from tfspeed.compiler.vectorize.pixels import form
from tfspeed.internals.graph import graphs

RNG = np.random.default_rng(1)
# Three examples: plain numbers, ties between channels, and zeros, extremes and NaN.
PICTURES = np.stack(
    [
        abs(noise(130, 127, 3)),
        whole(4, 130, 127, 3, dtype="float32") / 3,
        form.odd_numbers(RNG, (130, 127, 3), 0.1, subnormal=False),
    ]
)


def usual_ops(function):
    """Yield the types of the ops that run unless a form meets operands that it does not cover."""
    for op in function.ops:
        yield op.type
        for body in op.functions["then_branch"] if graphs.RARE in op.attrs else op.bodies:
            yield from usual_ops(body)


def assert_same_bits(written, replaced, passes="fuse"):
    fast = apply(passes, written, verify=False)
    functions = [function for stage in walk(fast.root) for function in stage.functions.values()]
    assert not set(replaced.split()) & {name for function in functions for name in usual_ops(function)}
    for ours, theirs in zip(parts(list(fast)), parts(list(written)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[theirs == 0]))
    return fast


def adjusted(x, amount):
    return tf.image.adjust_hue(x, amount), tf.raw_ops.AdjustSaturation(images=x, scale=amount)


def test_colours_keep_their_bits():
    @as_written
    def change(x, amount):
        hue = tf.raw_ops.AdjustHue(images=x, delta=amount)
        others = (tf.image.rgb_to_hsv, tf.image.hsv_to_rgb, tf.image.rgb_to_grayscale)
        return hue, tf.image.adjust_saturation(x, amount), *(other(x) for other in others)

    # The last two amounts go round the wheel more than once.
    amounts = np.float32([0.3, -1, 1e-9, 0, 0.9, 1, -7.3, 2.5])
    written = slices(PICTURES[np.arange(8) % 3], amounts).map(change)
    assert_same_bits(written, "AdjustHue AdjustSaturation RGBToHSV HSVToRGB MatMul")


def test_a_hue_is_left_to_the_kernel_where_a_subnormal_number_would_show():
    pictures = np.stack([PICTURES[0], form.odd_numbers(RNG, (130, 127, 3), 0.5)])
    written = slices(np.nan_to_num(pictures).clip(-1, 1)).map(
        lambda x: tf.bitcast(tf.image.adjust_hue(x, 0.2), tf.int32)
    )
    assert_same_bits(written, "AdjustHue")


def test_pictures_of_any_size_are_cut_into_pieces_or_left_to_the_kernel():
    picture = tf.constant(np.tile(PICTURES[0], (3, 2, 1)))
    written = slices([0, 3, 200, 390]).map(lambda rows: tf.image.adjust_saturation(picture[:rows], 1.4))
    assert_same_bits(written, "AdjustSaturation")


def test_a_batch_takes_an_amount_for_each_example_without_a_loop():
    pictures, amounts = PICTURES[np.arange(7) % 3, :90, :90], np.float32([0.1, -0.4, 1, 0.7, 0.2, -1, 3])
    written = slices(pictures, amounts).map(adjusted).batch(5)
    assert_same_bits(written, "AdjustHue AdjustSaturation", "batch-map")
    assert has_loop(adjusted, pictures[:, :3, :3], amounts)


@pytest.mark.parametrize(("window", "padding"), [((6, 5), "SAME"), ((9, 8), "VALID")])
def test_a_filter_keeps_its_bits(window, padding):
    weights = np.tile(noise(5, *window, 1, 1), (3, 1))
    # These two are left to the kernel.
    weights[3, 0, 0], weights[4, 0, 1, 2] = np.inf, 0.25
    written = slices(PICTURES[[0, 1, 2, 0, 0]], weights).map(
        lambda x, w: tf.nn.depthwise_conv2d(tf.stack([x, -x]), w, [1] * 4, padding)
    )
    assert_same_bits(written, "DepthwiseConv2dNative")


def warp(images, transforms, interpolation="BILINEAR", fill_mode="CONSTANT", filler=9.0):
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=transforms,
        output_shape=[66, 63],
        fill_value=filler,
        interpolation=interpolation,
        fill_mode=fill_mode,
    )


TRANSFORMS = np.float32(
    [
        [1, 0, 0, 0, 1, 0, 0, 0],
        [1, 0, -0.5, 0, -1, 49.5, 0, 0],
        [40, 3, -900, -7, 33, 1e4, 0, 0],
        *noise(12, 8) * [1, 1, 60, 1, 1, 60, 0.005, 0.005],
        # The kernel takes over for a horizon inside the picture, and for places that are far out or NaN.
        [1, 0, 0, 0, 1, 0, -0.125, 0],
        [1e9, 0, 3e18, 0, 1, 0, 0, 0],
        [np.nan, 0, 0, 0, 1, 0, 0, 0],
    ]
)


@pytest.mark.parametrize(
    ("fill_mode", "interpolation", "dtype"),
    [
        ("CONSTANT", "NEAREST", "uint8"),
        ("CONSTANT", "BILINEAR", "float32"),
        ("REFLECT", "BILINEAR", "uint8"),
        ("WRAP", "BILINEAR", "float32"),
        ("NEAREST", "NEAREST", "int32"),
    ],
)
def test_a_warp_keeps_its_bits(fill_mode, interpolation, dtype):
    picture = PICTURES[2:, :50, :71] if dtype == "float32" else whole(256, 1, 50, 71, 4, dtype=dtype)
    written = slices(TRANSFORMS).map(lambda t: warp(picture, t[None], interpolation, fill_mode))
    assert_same_bits(written, "ImageProjectiveTransformV3")


def test_batches_of_any_size_are_warped_in_chunks():
    pictures, transforms = tf.constant(noise(40, 50, 71, 3)), tf.constant(np.resize(TRANSFORMS[:15], (40, 8)))

    def build(*counts):
        return slices(*counts).map(lambda images, each: warp(pictures[:images], transforms[:each]))

    assert_same_bits(build([0, 1, 8, 21, 40], [0, 1, 8, 1, 40]), "ImageProjectiveTransformV3")
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(apply("fuse", build([4], [2]), verify=False))


def test_a_falsely_declared_shape_gives_no_other_picture():
    grey = tf.io.encode_png(whole(256, 50, 71, 1, dtype="uint8"))

    def decoded(file):
        image = tf.io.decode_png(file)
        image.set_shape([None, None, 3])
        return tf.reduce_max(warp(tf.image.resize(image[None], [50, 71]), TRANSFORMS[4:5]), -1)

    written = slices([grey]).map(decoded)
    fast = apply("fuse", written, verify=False)
    np.testing.assert_array_equal(*(parts(list(version))[0] for version in (fast, written)))


def test_a_mask_is_resized_as_the_kernel_does():
    mask, sizes = tf.constant(whole(9, 2, 31, 45, 1)), [[31, 45], [1, 200], [77, 1], [93, 20], [10, 91]]

    @as_written
    def resized(size):
        flags = itertools.product(("align_corners", "half_pixel_centers"), (False, True))
        return tuple(tf.raw_ops.ResizeNearestNeighbor(images=mask, size=size, **dict([f])) for f in flags)

    assert_same_bits(slices(np.int32(sizes)).map(resized), "")
    fast = apply("fuse", slices(np.int32([[0, 3]])).map(resized), verify=False)
    assert "Transpose" in usual_ops(fast.root.function)
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(fast)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_an_antialiased_resize_keeps_its_bits(dtype):
    picture = tf.constant(PICTURES[2] if dtype == "float32" else whole(256, 130, 127, 3, dtype=dtype))

    @as_written
    def resized(size):
        crop, methods = picture[: size[0], : size[1]], ("bilinear", "bicubic", "lanczos5", "mitchellcubic")
        return tuple(tf.image.resize(crop, [64, 70], method, antialias=True) for method in methods)

    written = slices(np.int32([[130, 127], [64, 70], [1, 9], [33, 101]])).map(resized)
    assert "Transpose" in usual_ops(assert_same_bits(written, "").root.function)


def test_forms_are_found_in_branches_and_loops():
    @as_written
    def change(x, choice):
        def step(index, x):
            amounts = (0.2, 1.9)
            return index + 1, tf.switch_case(
                (choice + index) % 2, [lambda a=a: tf.image.adjust_saturation(x, a) for a in amounts]
            )

        return tf.while_loop(lambda index, _: index < choice, step, (0, x))[1]

    assert_same_bits(slices(PICTURES, np.int32([1, 2, 3])).map(change), "AdjustSaturation")


@dataclass(frozen=True)
class Thirds(form.Form):
    divides: bool

    def compute(self, rounded, numbers):
        return [numbers / rounded(numbers * 0 + 3) if self.divides else numbers * (1 / 3)]

    def kernel(self, numbers):
        return tf.realdiv(numbers, tf.ones_like(numbers) + numbers * 0 + 2)

    def samples(self, rng):
        yield [noise(64)]


def test_a_form_that_rounds_another_way_is_not_used():
    assert form.checked(Thirds(divides=True)) is not None
    assert form.checked(Thirds(divides=False)) is None

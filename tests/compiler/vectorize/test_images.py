import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import (
    assert_batches,
    assert_both_fail,
    assert_same_batches,
    has_loop,
    looped,
    noise,
    split_of,
    whole,
)

from tfspeed.compiler.backend.emit import replay

IMAGES = np.abs(noise(7, 6, 5, 3))
PLACES = whole(4, 7, seed=1)
KERNEL = noise(3, 3, 3, 2, seed=1)
METHODS = ("bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic")


def transformed(images, matrices):
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images, transforms=matrices, output_shape=[4, 6], fill_value=0.5, interpolation="BILINEAR"
    )


def matrices(x, count):
    return [1, 0, 0, 0, 1, 0, 0, 0] + tf.reshape(x[:4, :4, 0], [2, 8])[:count] / 10


CASES = {
    "resize": lambda x, _: [
        tf.image.resize(x, [4, 7], m, antialias=a) for m in METHODS for a in (False, True)
    ],
    "resize-several": lambda x, _: tf.image.resize(tf.stack([x, 1 - x, x * x]), [3, 3]),
    "resize-with-pad": lambda x, _: (
        tf.image.resize_with_pad(x, 4, 7),
        tf.image.resize_with_crop_or_pad(x, 4, 7),
    ),
    "crop-and-resize": lambda x, i: (
        tf.image.crop_and_resize(tf.stack([x, -x]), x[:3, :4, 0], [i % 2, 1, 0], [3, 4]),
        tf.image.crop_and_resize(IMAGES, x[:2, :4, 0], [i, 6], [3, 4]),
    ),
    "flips": lambda x, i: (tf.image.flip_up_down(x), tf.image.rot90(x), tf.image.rot90(x[:5], i)),
    "boxes": lambda x, i: (
        tf.image.central_crop(x, 0.5),
        tf.image.crop_to_bounding_box(x, i, 1, 3, 3),
        tf.image.pad_to_bounding_box(x, i, 3 - i, 9, 9),
    ),
    "colour-spaces": lambda x, _: (
        tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x)),
        tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(x) / 2),
        tf.image.rgb_to_yuv(x),
        tf.image.convert_image_dtype(x, tf.uint8, saturate=True),
        tf.image.per_image_standardization(x),
    ),
    "one-factor-for-all": lambda x, _: (
        tf.image.adjust_contrast(x, 1.5),
        tf.image.adjust_hue(x, 0.2),
        tf.image.adjust_saturation(x, 1.5),
    ),
    "own-factor": lambda x, _: (
        tf.image.adjust_brightness(x, x[0, 0, 0]),
        tf.image.adjust_contrast(tf.stack([x, x * x]), x[0, 0, 0]),
        tf.image.adjust_gamma(x, x[0, 0, 0] + 0.5),
    ),
    "transforms": lambda x, _: (
        transformed(tf.stack([x, -x]), matrices(x, 1)),
        transformed(tf.stack([x, -x]), matrices(x, 2)),
        transformed(tf.stack([x, -x]), matrices(IMAGES[0], 2)),
        transformed(IMAGES[:1], matrices(x, 1)),
    ),
    "convolutions": lambda x, _: (
        tf.nn.conv2d(x[None], KERNEL, 2, "SAME"),
        tf.nn.conv1d(x, KERNEL[0], 1, "VALID"),
        tf.nn.atrous_conv2d(tf.stack([x, -x]), KERNEL, 2, "SAME"),
        tf.image.sobel_edges(x[None]),
        tf.nn.depthwise_conv2d(tf.stack([x, -x]), KERNEL * x[:3, :3, :, None], [1, 2, 2, 1], "SAME"),
    ),
    "windows": lambda x, _: (
        tf.nn.max_pool2d(x[None], 2, 2, "SAME"),
        tf.nn.avg_pool2d(x[None], 3, 1, "VALID"),
        tf.image.extract_patches(x[None], [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME"),
    ),
    "random": lambda x, _: tf.image.random_contrast(tf.image.random_brightness(x, 0.2, 1), 0.5, 1.5, 2),
    "stateless-random": lambda x, i: (
        tf.image.stateless_random_crop(x, [3, 3, 3], [i, 1]),
        tf.image.stateless_random_flip_left_right(x, [i, 2]),
        tf.image.stateless_random_contrast(x, 0.5, 1.5, [i, 3]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_image_op_stays_inside_each_example(name):
    assert_batches(CASES[name], IMAGES, PLACES)
    assert not has_loop(CASES[name], IMAGES, PLACES)


def test_random_colours_leave_no_integer_pixel_a_level_off():
    def body(x):
        return (
            tf.image.random_contrast(x, 0.5, 1.5, seed=1),
            tf.image.random_saturation(x, 0.5, 1.5, seed=2),
            tf.image.random_hue(x, 0.3, seed=3),
        )

    assert_batches(body, whole(256, 7, 99, 99, 3, dtype="uint8"))


@pytest.mark.parametrize("bad", [2, -1])
def test_a_box_cannot_pick_another_examples_image(bad):
    def body(x, i):
        return tf.image.crop_and_resize(tf.stack([x, -x]), x[:1, :4, 0], [i], [2, 2])

    assert_both_fail(body, IMAGES[:3], np.array([0, bad, 0], "int32"))


@pytest.mark.parametrize("bad", [4, -1])
def test_an_image_that_does_not_fit_its_box_fails(bad):
    def body(x, i):
        return tf.image.pad_to_bounding_box(x, i, 0, 9, 9)

    assert_both_fail(body, IMAGES[:3], np.array([0, bad, 0], "int32"))


RANDOM_LAYERS = {
    "RandomFlip": (),
    "RandomRotation": (0.2,),
    "RandomTranslation": (0.2, 0.2),
    "RandomZoom": (0.2,),
    "RandomCrop": (4, 3),
    "RandomContrast": (0.3,),
    "RandomBrightness": (0.3,),
    "RandomErasing": (),
    "RandomShear": (0.2, 0.2),
    "RandomColorJitter": ((0, 255), 0.2, 0.2, 0.2, 0.2),
    "RandomGaussianBlur": (),
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_a_keras_layer_gives_each_example_the_draws_that_it_got_alone(name):
    if not hasattr(keras.layers, name):
        pytest.skip("this Keras is older than the layer")
    ours, theirs = (getattr(keras.layers, name)(*RANDOM_LAYERS[name], seed=3) for _ in range(2))
    cut = split_of(ours, IMAGES * 255)
    assert not cut.head
    assert "TensorListStack" not in {op.type for op in cut.tail.ops}
    batches = tf.data.Dataset.from_tensor_slices(IMAGES * 255).batch(3)
    fast = batches.map(lambda batch: tuple(replay(cut.tail, [batch])))
    assert_same_batches(fast.repeat(2), looped(theirs, IMAGES * 255).repeat(2), tolerance=1e-3)


def test_keras_layers_that_draw_nothing():
    layers = keras.layers.Resizing(4, 6, crop_to_aspect_ratio=True), keras.layers.CenterCrop(4, 3)
    assert_batches(lambda x: [layer(x) for layer in layers], IMAGES)


@pytest.mark.parametrize("limit", [3.0, 3.9])
def test_a_crop_at_a_scaled_draw_may_come_out_short(limit):
    def body(x):
        top = tf.cast(tf.random.uniform([], 0, limit, seed=1), tf.int32)
        return tf.reduce_sum(x[top : top + 4])

    assert_batches(body, noise(30, 6))

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import assert_batches, assert_both_fail, noise, split_of, whole

IMAGES = noise(7, 5, 5, 3)
# Top, left, height and width.
BOXES = np.array(
    [[0, 0, 5, 5], [4, 4, 1, 1], [1, 2, 3, 2], [0, 3, 2, 2], [2, 0, 3, 1], [1, 1, 1, 4], [3, 2, 2, 3]],
    "int32",
)


def cut_out(image, box):
    return tf.image.crop_to_bounding_box(image, *tf.unstack(box))


def put_back(image, box):
    top, left, height, width = tf.unstack(box)
    patch = tf.image.crop_to_bounding_box(image, top, left, height, width)
    return image - tf.image.pad_to_bounding_box(patch, top, left, 5, 5)


def moved(image, box):
    return tf.image.pad_to_bounding_box(cut_out(image, box), box[1] % 2, 1, 6, 8)


def one_row(image, box):
    """Through an axis that is squeezed away, to the end, and with a filler."""
    row = tf.squeeze(tf.slice(image, [box[0], box[1], 1], [1, -1, 2]), 0)
    padded = tf.pad(row, [[1, box[1]], [0, 1]], constant_values=7)
    padded.set_shape([6, 3])
    return padded


@pytest.mark.parametrize("body", [put_back, moved, one_row])
@pytest.mark.parametrize("images", [IMAGES, whole(255, 7, 5, 5, 3, dtype="uint8")], ids=["float", "uint8"])
def test_a_box_that_is_padded_again_is_batched(body, images):
    assert_batches(body, images, BOXES)


def test_what_lies_outside_the_box_leaves_no_trace():
    assert_batches(moved, np.where(IMAGES > 0.5, np.float32("inf"), IMAGES), BOXES)


@pytest.mark.parametrize(
    ("body", "box"), [(put_back, [3, 0, 3, 1]), (put_back, [0, -1, 1, 1]), (one_row, [5, 0, 1, 1])]
)
def test_a_box_outside_its_picture_still_fails(body, box):
    assert_both_fail(body, IMAGES, np.concatenate([BOXES[:6], [box]], dtype="int32"))


def test_a_box_with_another_use_stays_per_example():
    def padded_with_its_mean(image, box):
        patch = cut_out(image, box)
        return tf.image.pad_to_bounding_box(patch, 0, 0, 5, 5), tf.reduce_mean(patch)

    assert "Slice" in {op.type for op in split_of(padded_with_its_mean, IMAGES, BOXES).head}


def holed(x, corner):
    top, bottom = corner[0], corner[1]
    hole = tf.zeros([3 - (top + bottom), 2], x.dtype)
    return tf.where(tf.pad(hole, [[top, bottom], [1, 0]], constant_values=1) == 0, -1.0, x)


def test_the_mask_of_a_hole_is_batched():
    corners = np.array([[0, 0], [1, 1], [3, 0], [0, 2], [2, 1], [1, 0], [0, 3]], "int32")
    assert_batches(holed, noise(7, 3, 3), corners)
    assert_batches(lambda x, c: tf.cond(c[0] > 0, lambda: holed(x, c), lambda: x), noise(7, 3, 3), corners)


@pytest.mark.parametrize("bad", [[2, 2], [-1, 1]])
def test_a_hole_that_does_not_fit_still_fails(bad):
    assert_both_fail(holed, noise(2, 3, 3), np.array([[1, 1], bad], "int32"))

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, whole
from support.pipelines import Dataset, apply, assert_rewrites, assert_same_elements, compiled, slices

from tfspeed.compiler.ir.stages import walk

SIZES = [(20, 24), (17, 31), (24, 20), (12, 12), (19, 13)]


def pngs(sizes=SIZES, seed=0):
    return [tf.io.encode_png(whole(256, *size, 3, seed=seed, dtype="uint8")).numpy() for size in sizes]


def load(*files):
    return tuple(tf.cast(tf.io.decode_png(file, 3), tf.float32) / 255 for file in files)


def pairs(body, second=SIZES):
    return slices(pngs(), pngs(second, seed=1)).map(as_written(load)).map(as_written(body))


def ops_after(dataset):
    root = compiled("move-crop", dataset).root
    return [op for stage in walk(root) for function in stage.functions.values() for op in function.ops]


def cropped_types(dataset):
    crops = [op for op in ops_after(dataset) if "Slice" in op.type and op.inputs[0].shape.rank > 2]
    return {op.inputs[0].dtype for op in crops if op.inputs[0].shape[-2] is None}


def stacked(a, b):
    both = tf.image.random_crop(tf.stack([a, b]), [2, 8, 8, 3], seed=1)
    return both[0], both[1]


def concatenated(a, b):
    return tf.image.random_crop(tf.concat([a, b], -1), [8, 8, 6], seed=1)


def boxed(a, b):
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(a), tf.zeros([1, 0, 4]), seed=1, use_image_if_no_bounding_boxes=True
    )
    return tf.slice(tf.concat([a, b], 2), begin, size)


def indexed(a, b):
    top = tf.random.uniform([], 0, tf.shape(a)[0], tf.int32, seed=1)
    return a[top : top + 8, -5:], b[..., top:2:-2, :], tf.size(b, tf.int64)


BODIES = {
    "stack": stacked,
    "concat": concatenated,
    "box": boxed,
    "indexing": indexed,
    "unstack": lambda a, b: tuple(tf.unstack(tf.stack([a, b], -1)[2:9, 3:7], axis=-1)),
    "channel-means": lambda a, b: tf.image.central_crop((a - [0.1, 0.2, 0.3]) * b, 0.5),
    "bounding-box": lambda a, b: tf.image.crop_to_bounding_box(tf.where(a > 0.5, a, b), 1, 2, 5, 6),
    "int64": lambda a, b: tf.slice(a + b, np.array([1, 2, 1], "int64"), np.array([-1, 4, 2], "int64")),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_the_decoded_bytes_are_cropped_with_the_same_draws(body):
    assert cropped_types(pairs(body)) == {tf.uint8}
    assert_same_elements(apply("move-crop", pairs(body)), pairs(body), tolerance=0)


def test_paired_patches_are_never_stacked_and_the_rest_is_batched():
    assert not [op for op in ops_after(pairs(stacked)) if op.type == "Pack" and op.outputs[0].shape.rank > 1]
    assert_rewrites(
        "move-crop batch-map", lambda: pairs(stacked).batch(2), "slices | map | map | batch(2) | map"
    )


def test_an_operand_that_turns_out_to_broadcast_still_does():
    def build():
        return pairs(lambda a, b: (a * b)[3:9, 2:7], [(1, 24), (17, 1), (1, 1), (12, 12), (19, 13)])

    assert cropped_types(build()) == {tf.uint8}
    assert_rewrites("move-crop", build, "slices | map | map", epochs=1)


@pytest.mark.parametrize(
    "body",
    [
        stacked,
        concatenated,
        lambda a, b: (a + b)[:4, :4],
        lambda a, b: tf.stack([a, b])[:, :4, :4][0],
        lambda a, b: (tf.ensure_shape(b, [None, 24, 3]) * 2)[:4, :4],
        lambda a, b: tf.slice(tf.stack([a, a]), [tf.shape(b)[0] % 2, 0, 0, 0], [2, 4, 4, 3]),
        lambda a, b: tf.slice(b, [0, 0, 0], [14, 14, 3]),
    ],
    ids=["stack", "concat", "sum", "unused", "ensure-shape", "stack-axis", "too-small"],
)
def test_the_same_examples_fail(body):
    def build():
        return pairs(body, [(20, 24), (17, 30), (24, 20), (13, 12), (19, 13)])

    assert cropped_types(build()) == {tf.uint8}
    fast = apply("move-crop", build(), verify=False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(fast)
    assert len(list(fast.ignore_errors())) == len(list(build().ignore_errors()))


def test_work_moves_past_a_shuffle_which_keeps_its_order():
    def build():
        return slices(pngs(), pngs(seed=1)).map(load).shuffle(4, seed=3).map(stacked)

    assert cropped_types(build()) == {tf.uint8}
    assert_rewrites("move-crop", build, "slices | map | shuffle(4) | map")


def test_a_shuffle_is_not_made_to_hold_more():
    narrowed = slices(pngs()).map(lambda file: tf.cast(load(file)[0], tf.float16))
    wide = Dataset.range(3).map(lambda n: tf.cast(tf.random.uniform([n + 9, n + 9, 3]), tf.float16))
    assert cropped_types(narrowed.shuffle(4).map(lambda x: x[:4, :4])) == {tf.uint8}
    assert cropped_types(wide.shuffle(4).map(lambda x: x[:4, :4])) == {tf.float16}


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (lambda a, b: ((a - tf.reduce_mean(b))[:4, :4], b[:4, :4]), "needs-whole"),
        (lambda a, b: (tf.cast(a, tf.int16) // tf.cast(b + 1, tf.int16))[:4, :4], "errors"),
        (lambda a, b: tf.cast(tf.exp(a + b)[:4, :4], tf.uint8), "rounding"),
    ],
    ids=["needs-whole", "errors", "rounding"],
)
def test_refusals(body, code):
    assert assert_rewrites("move-crop", lambda: pairs(body), "slices | map | map", epochs=1).codes == {code}


def test_small_examples_and_mere_flips_are_left_alone():
    small = slices(whole(256, 4, 28, 28)).map(lambda x: tf.cast(x, tf.float32)[:8, :8])
    for dataset in (small, pairs(lambda a, b: (a[:, ::-1], b))):
        assert not compiled("move-crop", dataset).steps

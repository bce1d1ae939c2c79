"""hoist-filter, drop-unused, shuffle-small and merge-maps."""

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, whole
from support.pipelines import apply, assert_rewrites, compiled, slices

from tfspeed.compiler.ir.stages import walk

IMAGES, LABELS = whole(256, 9, 8, 8, 3, dtype="uint8"), np.arange(9)
FILES = [tf.io.encode_png(image).numpy() for image in IMAGES]
BROKEN = [*FILES[:3], b"broken", *FILES[4:]]


def enlarge(image, side=64):
    return tf.image.resize(image, [side, side]) / 255


def decode(file, side=64):
    return enlarge(tf.io.decode_png(file, 3), side)


def even(_, label):
    return label % 2 == 0


def labelled(body, examples=IMAGES):
    return slices(examples, LABELS).map(as_written(lambda x, label: (body(x), label)))


def op_types(name, dataset):
    root = compiled(name, dataset).root
    return {op.type for stage in walk(root) for function in stage.functions.values() for op in function.ops}


def test_a_filter_on_the_label_goes_first():
    assert_rewrites("hoist-filter", lambda: labelled(enlarge).filter(even), "slices | filter | map")


def test_draws_stay_ahead_of_the_filter():
    def build():
        return labelled(lambda x: enlarge(x) + tf.random.uniform([], seed=1)).filter(even)

    assert_rewrites("hoist-filter", build, "slices | map | filter | map")


def test_an_example_that_the_filter_drops_still_fails():
    fast = apply("hoist-filter", labelled(decode, BROKEN).filter(even), verify=False)
    assert fast.codes == {"errors"}
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(fast)


def test_where_errors_are_ignored_the_filter_goes_ahead_of_decoding():
    def build():
        return labelled(decode, BROKEN).filter(lambda _, label: label > 1).ignore_errors()

    assert_rewrites("hoist-filter", build, "slices | filter | map | ignore_errors")


def test_what_hoist_filter_declines():
    noisy = labelled(lambda x: tf.random.normal([64, 64, 3], seed=1)).filter(even)
    assert apply("hoist-filter", noisy).codes == {"not-pure"}
    bright = labelled(enlarge).filter(lambda x, _: tf.reduce_mean(x) > 0.5)
    assert apply("hoist-filter", bright).codes == {"needs-result"}
    assert apply("hoist-filter", labelled(lambda x: x + 1).filter(even)).shape == "slices | map | filter"


def test_an_ignored_result_is_not_made():
    def build():
        return labelled(enlarge).shuffle(5, seed=1).map(lambda _, label: label + 1)

    assert "ResizeBilinear" not in op_types("drop-unused", build())
    assert_rewrites("drop-unused", build, "slices | shuffle(5) | map")


def test_an_ignored_result_that_can_fail_still_does():
    fast = apply("drop-unused", labelled(decode, BROKEN).map(lambda _, label: label), verify=False)
    assert fast.codes == {"errors"}
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(fast)


def shuffled(body):
    """Of unknown length, so that the buffer counts as full."""
    files = slices(FILES).filter(lambda _: True)
    return files.map(as_written(body)).shuffle(10_000, seed=1)


def test_files_are_shuffled_and_then_decoded_in_the_same_order():
    assert_rewrites("shuffle-small", lambda: shuffled(decode), "slices | filter | shuffle(10000) | map")


def test_draws_stay_ahead_of_the_shuffle():
    def build():
        return shuffled(lambda file: decode(file) * tf.random.uniform([], seed=2))

    assert_rewrites("shuffle-small", build, "slices | filter | map | shuffle(10000) | map")


def test_what_shuffle_small_declines():
    assert apply("shuffle-small", shuffled(decode).take(3)).codes == {"errors"}
    assert apply("shuffle-small", shuffled(decode).ignore_errors()).codes == {"errors"}
    assert apply("shuffle-small", shuffled(lambda _: tf.random.normal([64, 64, 3]))).codes == {"order"}
    assert apply("shuffle-small", labelled(enlarge).shuffle(10_000)).shape == "slices | map | shuffle(10000)"


def test_light_maps_run_as_one_with_their_draws_in_turn():
    def build():
        halved = slices(LABELS).map(lambda n: n / 2, num_parallel_calls=2)
        return halved.map(lambda x: x + tf.random.uniform([], dtype=x.dtype, seed=1)).map(lambda x: (x, -x))

    assert_rewrites("merge-maps", build, "slices | map")


def test_maps_of_batches_are_compiled_as_one():
    def build():
        return slices(IMAGES).batch(4).map(enlarge).map(lambda x: tf.tanh(x) * 2)

    assert_rewrites("merge-maps fuse", build, "slices | batch(4) | map(xla)")


def test_filters_run_as_one_unless_the_second_could_fail():
    odd = slices(LABELS).filter(lambda n: n % 2 == 1)
    assert_rewrites("merge-maps", lambda: odd.filter(lambda n: n > 2), "slices | filter")
    guarded = assert_rewrites(
        "merge-maps", lambda: odd.filter(lambda n: 9 // n > 1), "slices | filter | filter"
    )
    assert guarded.codes == {"errors"}


def test_what_merge_maps_declines():
    count = tf.Variable(0, dtype=tf.int64)
    counting = slices(LABELS).map(lambda n: n + count.assign_add(1)).map(lambda n: n * count)
    assert apply("merge-maps", counting).codes == {"state"}
    drawing = slices(LABELS).map(lambda n: 9 // n).map(lambda n: (n, tf.random.uniform([], seed=1)))
    assert apply("merge-maps", drawing.ignore_errors()).codes == {"ignore-errors"}
    assert apply("merge-maps", labelled(enlarge).map(lambda x, _: x + 1)).shape == "slices | map | map"

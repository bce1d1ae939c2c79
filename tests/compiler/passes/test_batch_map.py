import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import Dataset, apply, assert_rewrites, epoch, slices

IMAGES = noise(11, 6, 6, 3)
NUMBERS = [*map(str, range(9)), "n/a", "5"]


def centre(x):
    return x - tf.reduce_mean(x)


def test_maps_move_past_shuffles_repeats_and_each_other():
    def build():
        return (
            slices(IMAGES).map(centre).shuffle(5, seed=1).map(tf.tanh).repeat(2).take(19).prefetch(1).batch(3)
        )

    assert_rewrites(
        "batch-map", build, "slices | shuffle(5) | repeat(2) | take(19) | prefetch | batch(3) | map"
    )


def test_nested_ragged_and_sparse_parts_are_carried_along():
    def body(x, i):
        ragged = tf.RaggedTensor.from_row_lengths(tf.range(i), [i])
        return {"x": (centre(x), None), "ragged": ragged, "sparse": tf.sparse.from_dense([i, 0])}

    assert_rewrites(
        "batch-map", lambda: slices(IMAGES, np.arange(11)).map(body).batch(3), "slices | map | batch(3) | map"
    )


def test_a_map_is_cut_at_an_op_without_a_batched_form():
    pngs = [
        tf.io.encode_png(tf.cast(tf.abs(image[: 3 + i % 3]) * 255, tf.uint8))
        for i, image in enumerate(IMAGES)
    ]

    def build():
        return (
            slices(pngs).map(lambda png: centre(tf.image.resize(tf.io.decode_png(png, 3), [4, 4]))).batch(3)
        )

    assert assert_rewrites("batch-map", build, "slices | map | batch(3) | map").codes == {"unbatchable"}


def test_maps_in_the_branches_of_a_zip_are_batched():
    def build():
        labels = Dataset.range(11).map(lambda i: tf.one_hot(i, 11))
        return Dataset.zip((slices(IMAGES).map(centre).map(tf.tanh), labels)).batch(3)

    assert_rewrites("batch-map", build, "zip(slices, range) | batch(3) | map")


def test_seeded_draws_before_a_shuffle_stay_with_their_examples():
    def build():
        return slices(IMAGES).map(lambda x: x + tf.random.uniform([], seed=1)).shuffle(5, seed=1).batch(3)

    assert assert_rewrites("batch-map", build, "slices | map | shuffle(5) | batch(3) | map").codes == {
        "order"
    }


@pytest.mark.parametrize("drop", [False, True])
def test_a_keras_layer_draws_the_same_in_every_epoch(drop):
    def build():
        flip = keras.layers.RandomFlip(seed=3)
        return slices(IMAGES).map(lambda x: (flip(x), flip(x))).batch(3, drop_remainder=drop)

    assert_rewrites("batch-map", build, "slices | batch(3) | map" + " | filter" * drop, epochs=3)


def test_a_layer_that_two_maps_share_is_left_in_its_order():
    def build():
        flip = keras.layers.RandomFlip(seed=3)
        return slices(IMAGES).map(lambda x: flip(x)).map(lambda x: flip(x + 1)).batch(3)

    assert "state" in assert_rewrites("batch-map", build, "slices | map | map | batch(3) | map").codes


def test_a_random_generator_stays_in_step():
    def build():
        generator = tf.random.Generator.from_seed(5)
        return slices(IMAGES).map(lambda x: centre(x) + generator.normal([3])).batch(3)

    assert_rewrites("batch-map", build, "slices | map | batch(3) | map")


def test_a_counter_in_a_variable_counts_each_example_and_no_probe():
    seen = tf.Variable(0.0)
    fast = apply("batch-map", slices(IMAGES).map(lambda x: centre(x) * 0 + seen.assign_add(1.0)).batch(3))
    assert (fast.shape, seen.numpy()) == ("slices | map | batch(3) | map", 0)
    np.testing.assert_array_equal(epoch(fast)[0][:, 0, 0, 0], np.arange(1, 12))


def test_a_variable_or_mutable_table_is_read_anew_and_not_moved_past_a_shuffle():
    scale, table = tf.Variable(1), tf.lookup.experimental.MutableHashTable(tf.int64, tf.int32, 1)
    written = Dataset.range(4).map(lambda i: table.lookup(i) * scale + 0)
    fast = apply("batch-map", written.batch(4))
    scale.assign(3)
    table.insert(np.array([1]), [2])
    assert epoch(fast)[0].tolist() == [3, 6, 3, 3]
    assert "order" in apply("batch-map", written.shuffle(4).batch(4)).codes


def test_python_runs_once_an_example_and_the_rest_is_batched():
    calls = []

    def load(i):
        calls.append(int(i))
        return IMAGES[i]

    def body(i):
        return centre(tf.ensure_shape(tf.numpy_function(load, [i], tf.float32), [6, 6, 3]))

    fast = apply("batch-map", Dataset.range(11).map(body).batch(3))
    assert (fast.shape, fast.codes, calls) == ("range | map | batch(3) | map", {"python"}, [])
    np.testing.assert_allclose(epoch(fast)[0], IMAGES - IMAGES.mean((1, 2, 3), keepdims=True), atol=1e-6)
    assert calls == [*range(11)]


def test_ignore_errors_drops_the_bad_example_alone():
    def build():
        return slices(NUMBERS).map(lambda text: tf.strings.to_number(text) * 2 + 1).ignore_errors().batch(4)

    assert_rewrites("batch-map", build, "slices | map | ignore_errors | batch(4) | map")


def test_ignore_errors_after_the_batch_drops_what_it_did():
    def build():
        return slices(NUMBERS).map(lambda text: tf.strings.to_number(text) * 2).batch(4).ignore_errors()

    assert_rewrites("batch-map", build, "slices | map | batch(4) | map | ignore_errors")


@pytest.mark.parametrize(
    "finish",
    [
        lambda rows: rows.batch(4),
        lambda rows: rows.batch(4, drop_remainder=True),
        lambda rows: rows.map(lambda number: 1.0).batch(4),
        lambda rows: rows.shard(2, 0).batch(4),
    ],
    ids=["plain", "in-the-dropped-remainder", "result-unused", "in-another-shard"],
)
def test_a_bad_row_still_raises(finish):
    written = finish(slices(NUMBERS).map(lambda text: tf.strings.to_number(text) + 1))
    fast = apply("batch-map fuse", written)
    assert fast.shape.endswith(("batch(4) | map", "map | filter"))
    for version in (written, fast):
        with pytest.raises(tf.errors.InvalidArgumentError, match="n/a"):
            list(version)


def test_a_shuffle_is_not_made_to_hold_larger_elements():
    written = Dataset.from_tensors(noise(128, 128)).repeat(4000).map(tf.reduce_mean).shuffle(4000).batch(3)
    assert "shuffle-memory" in apply("batch-map", written).codes


def test_a_shuffle_is_not_made_to_hold_the_rows_that_windows_are_cut_from():
    def window(n):
        tokens = tf.cumsum(tf.unique(tf.range(n)).y * 3 + 1) % 7
        return tf.reduce_sum(tf.roll(tokens, 1, 0)[::2] - 1) * 2 - 1

    written = Dataset.range(4000).map(window).shuffle(4000).batch(3)
    assert "shuffle-memory" in apply("batch-map", written, verify=False).codes


def test_rows_of_large_elements_stay_per_example():
    table = noise(1 << 17)
    written = slices([1, 2]).map(lambda n: tf.argmax(tf.ones([n, 1]) - table, 0)).batch(64)
    rewritten = apply("batch-map", written, verify=False)
    assert "batch(64) | map" not in rewritten.shape


def test_a_source_read_through_a_cache_is_left_alone():
    def build():
        return slices(IMAGES).map(tf.exp).cache().map(centre).batch(3)

    assert_rewrites("batch-map", build, "slices | map | cache | batch(3) | map")

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import (
    assert_batches,
    assert_both_fail,
    assert_same_batches,
    batched,
    has_loop,
    looped,
    noise,
    split_of,
)

from tfspeed.compiler.ir.ops import BULK, DRAW
from tfspeed.compiler.vectorize.random import draws, philox, philox_check

IMAGES = noise(7, 5, 5, 3)
SEEDS = np.random.default_rng(0).integers(-(2**63), 2**63, (7, 2))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x + tf.random.uniform([], seed=1),
        lambda x: x + tf.random.normal([5, 3], seed=1),
        lambda x: tf.image.random_crop(x, [3, 3, 3], seed=2),
        lambda x: tf.image.random_flip_left_right(tf.image.random_flip_up_down(x, seed=1), seed=2),
    ],
)
def test_a_seeded_op_gives_the_very_same_draws_across_repeats(body):
    assert_batches(body, IMAGES)
    assert_same_batches(batched(body, IMAGES).repeat(2), looped(body, IMAGES).repeat(2))


def test_unseeded_draws_are_one_for_each_example_and_keep_their_sharing():
    def body(_):
        shared = tf.random.uniform([])
        return shared, shared * 2, tf.random.uniform([])

    first, doubled, other = next(batched(body, np.arange(2000), size=2000).as_numpy_iterator())
    assert len(set(first)) > 1990
    np.testing.assert_array_equal(doubled, first * 2)
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.15


def test_a_keras_seed_counts_on_as_it_did():
    def twice(generator):
        return lambda x: (generator.next(), generator.next())

    ours, theirs = (keras.random.SeedGenerator(5) for _ in range(2))
    assert_same_batches(batched(twice(ours), IMAGES), looped(twice(theirs), IMAGES))
    np.testing.assert_array_equal(ours.state.numpy(), [5, 14])


def assert_identical_without_a_loop(body, *arrays, size=3):
    assert_batches(body, *arrays, size=size, tolerance=0)
    assert not has_loop(body, *arrays)


def uniform_draws(draw):
    return (
        draw([]),
        draw([3, 3]),
        draw([3], dtype=tf.float64),
        draw([5], minval=-4, maxval=9, dtype=tf.int32),
        draw([2], minval=tf.int32.min, maxval=tf.int32.max, dtype=tf.int32),
        draw([3], minval=tf.int64.min + 5, maxval=tf.int64.max, dtype=tf.int64),
    )


def test_a_seeded_stream_is_the_same_to_the_last_bit():
    def body(_):
        return uniform_draws(lambda shape, **kind: tf.random.uniform(shape, seed=3, **kind))

    assert_identical_without_a_loop(body, SEEDS)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_draw_from_each_examples_seed_is_the_same_to_the_last_bit(dtype):
    def body(seed):
        return (
            uniform_draws(lambda shape, **kind: tf.random.stateless_uniform(shape, seed, **kind)),
            tf.random.split(seed, 3),
            tf.random.stateless_uniform([3], seed, None, None, tf.uint64),
            tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed),
        )

    assert_identical_without_a_loop(body, SEEDS.astype(dtype))


def test_a_counter_carries_into_its_high_half():
    def body(key, counter):
        return tf.raw_ops.StatelessRandomUniformV2(shape=[16], key=key, counter=counter, alg=1)

    counters = np.array([[2**64 - 2, 5], [2**32 - 1, 0], [2**64 - 1, 2**64 - 1]], "uint64")
    assert_identical_without_a_loop(body, SEEDS[:3, :1].astype("uint64"), counters)


def test_normal_draws_are_the_same_up_to_rounding():
    def body(seed):
        return tf.random.normal([5], seed=1), tf.random.stateless_normal([3, 3], seed)

    assert_batches(body, SEEDS, tolerance=1e-6)
    assert not has_loop(body, SEEDS)


def test_a_batch_may_need_more_blocks_than_the_smallest_compiled_size():
    assert_identical_without_a_loop(lambda _: tf.random.uniform([9], seed=1), np.arange(300), size=200)


@pytest.mark.parametrize(
    "body",
    [
        lambda limit: tf.random.uniform([2], 1, limit, tf.int32, seed=1),
        lambda limit: tf.random.stateless_uniform([2], [limit, 0], 1, limit, tf.int32),
    ],
)
def test_each_example_has_its_own_range_and_an_empty_one_fails(body):
    assert_identical_without_a_loop(body, np.array([2, 9, 100, 3], "int32"))
    assert_both_fail(body, np.array([2, 1, 5], "int32"), match="Need minval < maxval")


def test_large_draws_and_other_distributions_run_in_a_loop():
    def body(seed):
        return (
            tf.random.uniform([40, 40], seed=1),
            tf.random.uniform([3], dtype=tf.float16, seed=1),
            tf.random.truncated_normal([3], seed=1),
            tf.random.gamma([2], 2.0, seed=1),
            tf.random.shuffle(seed, seed=1),
            tf.random.stateless_truncated_normal([3], seed),
            tf.random.stateless_gamma([2], seed, 2.0),
            tf.random.stateless_categorical([[0.0, 1.0]], 3, seed),
        )

    assert_batches(body, SEEDS, tolerance=0)


def test_an_unseeded_draw_keeps_the_marks_that_verification_needs():
    def body(limit):
        return tf.random.uniform([2]), tf.random.uniform([], 0, limit, tf.int32)

    tail = split_of(body, np.array([2, 3], "int32")).tail
    marks = {op.type: BULK in op.attrs for op in tail.all_ops() if DRAW in op.attrs}
    assert marks == {"RandomUniform": True, "RandomUniformInt": False}


@tf.function
def jitter(x):
    return x + tf.random.uniform([], seed=1)


def twins_and_a_branch(x):
    return jitter(x), jitter(x), tf.cond(x > 0, lambda: jitter(x), lambda: x)


@pytest.fixture(scope="module")
def versions():
    return [version(twins_and_a_branch, noise(12), size=4) for version in (batched, looped)]


def two_iterators_in_turn(dataset):
    return [batch for pair in zip(dataset, dataset, strict=True) for batch in pair]


@pytest.mark.parametrize(
    "read",
    [
        lambda dataset: [*dataset, *dataset],
        lambda dataset: dataset.repeat(2),
        lambda dataset: dataset.concatenate(dataset),
        lambda dataset: tf.data.Dataset.zip(dataset, dataset),
        lambda dataset: tf.data.Dataset.range(2).flat_map(lambda _: dataset),
        lambda dataset: tf.distribute.MirroredStrategy(["CPU:0"]).experimental_distribute_dataset(dataset),
        two_iterators_in_turn,
    ],
)
def test_a_stream_starts_again_and_carries_on_where_the_kernels_did(versions, read):
    ours, theirs = (tf.nest.flatten(list(read(dataset))) for dataset in versions)
    np.testing.assert_array_equal(ours, theirs)


def test_a_dataset_with_streams_can_be_serialized(versions):
    variant = tf.data.experimental.to_variant(versions[0])
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=variant)
    copy = tf.data.experimental.from_variant(
        tf.raw_ops.DatasetFromGraph(graph_def=graph), versions[0].element_spec
    )
    assert_same_batches(copy, versions[1], tolerance=0)


def test_the_self_check_passes_and_leaves_the_global_seed_alone():
    def after(action):
        tf.random.set_seed(3)
        action()
        return float(tf.random.uniform([]))

    def check():
        assert philox_check.keyed_words_match.__wrapped__()
        assert philox_check.seeded_words_match.__wrapped__()

    try:
        assert after(check) == after(lambda: None)
    finally:
        tf.random.set_seed(None)


def test_where_tensorflow_draws_otherwise_the_kernels_are_looped(monkeypatch):
    for name in ("keyed_words", "seeded_words"):
        right = getattr(philox, name)
        monkeypatch.setattr(philox, name, lambda *given, right=right: tf.bitwise.invert(right(*given)))
        monkeypatch.setattr(draws, f"{name}_match", getattr(philox_check, f"{name}_match").__wrapped__)

    def body(seed):
        return tf.random.uniform([], seed=1), tf.random.stateless_uniform([], seed)

    assert_batches(body, SEEDS, tolerance=0)
    assert has_loop(body, SEEDS)

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import Dataset, apply, assert_rewrites, assert_same_elements, slices

from tfspeed.compiler.analysis.access_pattern import AccessPattern

ROWS = noise(40, 3)
TEXT = [*map(str, range(20)), "n/a"]


def positive(x):
    return x[0] > 0


@pytest.mark.parametrize("drop", [False, True])
def test_a_filter_drops_rows_of_a_chunk_and_batches_are_made_up_again(drop):
    def build():
        return slices(ROWS).map(tf.tanh).filter(positive).batch(3, drop_remainder=drop)

    assert_rewrites("chunk-map", build, "slices | batch(3) | map | rebatch(3)")


def test_a_chunk_may_lose_all_its_rows():
    def build():
        return Dataset.range(40).filter(lambda i: i % 17 < 2).batch(4)

    assert_rewrites("chunk-map", build, "range | batch(4) | map | rebatch(4)")


def test_a_map_after_the_filter_sees_only_what_was_kept():
    def build():
        return Dataset.range(-5, 9).filter(lambda i: i != 0).map(lambda i: 100 // i).batch(4)

    assert_rewrites("chunk-map batch-map", build, "range | batch(4) | map | rebatch(4) | map")


def test_a_random_map_before_a_shuffle_keeps_its_draws_and_its_length():
    def build():
        return (
            slices(ROWS)
            .map(lambda x: x + tf.random.uniform([], seed=2))
            .shuffle(9, seed=1)
            .repeat(2)
            .batch(7)
        )

    assert_rewrites(
        "chunk-map", build, "slices | batch(7) | map | unbatch | shuffle(9) | repeat(2) | batch(7)"
    )


def test_a_distributed_dataset_ends_in_a_real_batch():
    written = slices(ROWS).filter(positive).batch(4)
    fast = apply("chunk-map", written, AccessPattern(direct=True, distributed=True))
    assert fast.shape == "slices | batch(4) | map | unbatch | batch(4)"


@pytest.mark.parametrize(
    ("finish", "access", "code"),
    [
        (lambda rows: rows.ignore_errors().batch(4), AccessPattern(direct=True), "ignore-errors"),
        (lambda rows: rows.take(19).batch(4), AccessPattern(direct=True), "errors"),
        (lambda rows: rows.batch(4), AccessPattern(direct=True, may_stop=True), "errors"),
        (lambda rows: rows, AccessPattern(), "not-batched"),
    ],
)
def test_a_chunk_never_spreads_an_error(finish, access, code):
    fast = apply("chunk-map", finish(slices(TEXT).map(tf.strings.to_number).filter(lambda x: x > 0)), access)
    assert fast.codes == {code}
    assert "filter" in fast.shape


def test_a_generator_is_not_read_ahead():
    source = Dataset.from_generator(lambda: range(9), output_signature=tf.TensorSpec([], tf.int64))
    assert apply("chunk-map", source.filter(lambda i: i > 2).batch(2)).codes == {"read-ahead"}


def test_elements_of_varying_shape_are_not_stacked():
    written = slices(np.arange(9)).map(tf.eye).filter(lambda square: tf.size(square) > 2).padded_batch(2)
    assert apply("chunk-map", written).codes == {"varying-shape"}


def test_rows_pass_a_shuffle_packed_and_are_never_unpacked_one_by_one():
    def build():
        rows = (
            slices(np.arange(19) % 7).map(lambda n: (tf.range(n), n)).filter(lambda row, _: tf.size(row) != 2)
        )
        return rows.shuffle(5, seed=1).map(lambda row, n: (row[:4] + n, n)).padded_batch(3)

    chunks = "slices | batch(3) | map | unbatch"
    assert_rewrites("chunk-map", build, f"{chunks} | map | shuffle(5) | map | padded_batch(3)")
    assert_rewrites("chunk-map batch-map", build, f"{chunks} | shuffle(5) | batch(3) | map")


def test_a_shuffle_that_is_used_twice_is_not_read_ahead_into_its_next_order():
    rows = Dataset.range(4).shuffle(4, seed=1).repeat(3)
    noisy = rows.map(lambda i: i + tf.random.uniform([], 0, 1, tf.int64)).shuffle(2, seed=1)
    assert apply("chunk-map", Dataset.zip(noisy, rows).batch(9)).codes == {"read-ahead"}


def test_the_inputs_of_a_random_mixture_are_chunked_unless_one_ends_it():
    def mixture(repeats, stops):
        numbers = slices([str(n) for n in range(23)]).map(tf.strings.to_number)
        low = numbers.filter(lambda x: x < 5).repeat(repeats)
        high = numbers.filter(lambda x: x > 5).repeat(repeats)
        return Dataset.sample_from_datasets([low, high], [0.3, 0.7], 1, stop_on_empty_dataset=stops).batch(4)

    chunked = apply("chunk-map", mixture(2, stops=False))
    assert chunked.shape.count("batch(4) | map | unbatch") == 2
    assert_same_elements(chunked, mixture(2, stops=False))
    assert apply("chunk-map", mixture(None, stops=True)).shape.count("unbatch") == 2
    assert apply("chunk-map", mixture(2, stops=True)).codes == {"errors"}

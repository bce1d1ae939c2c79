import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import Dataset, apply, assert_rewrites, assert_same_elements, slices

ROWS = noise(11, 3)


@pytest.mark.parametrize(("start", "step"), [(0, 1), (7, 3), (-2, -5)])
def test_a_counter_gives_the_same_numbers_and_still_has_no_end(start, step):
    assert_rewrites(
        "count-up", lambda: Dataset.counter(start, step).batch(4).take(3), "range | batch(4) | take(3)"
    )
    assert apply("count-up", Dataset.counter(start, step)).cardinality() == tf.data.INFINITE_CARDINALITY


def scanning(function, source=None, start=0):
    source = Dataset.from_tensors(0).repeat() if source is None else source
    return source.scan(tf.constant(start, tf.int64), function)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Dataset.counter(2**31 - 2, dtype=tf.int32),
        lambda: Dataset.counter(3, 0),
        lambda: Dataset.counter(0, 2**61),
        lambda: Dataset.counter(2**63 - 2),
        lambda: scanning(lambda n, _: (n + 1,) * 2),
        lambda: scanning(lambda n, _: (n + n, n), start=1),
        lambda: scanning(lambda n, _: (n * 2, n), start=1),
        lambda: scanning(lambda n, x: (n + 1, (n, x))),
        lambda: scanning(lambda n, x: (n + x, n), Dataset.from_tensors(tf.constant(2, tf.int64)).repeat()),
        lambda: scanning(lambda n, _: (n + 1, n), Dataset.from_tensors(0).repeat(3)),
    ],
)
def test_any_other_scan_stays(build):
    assert "scan" in apply("count-up", build().take(5)).shape


def test_a_map_before_a_prefetch_is_batched_behind_the_zip_with_its_counter():
    def build():
        rows = slices(ROWS).map(tf.square).prefetch(2)
        pairs = Dataset.zip(rows, Dataset.counter()).shuffle(5, seed=1)
        return pairs.map(lambda x, n: x + tf.random.stateless_uniform([3], [n, 1])).batch(4)

    rewritten = apply("count-up chunk-map batch-map", build())
    assert rewritten.shape == "zip(slices | prefetch, range) | shuffle(5) | batch(4) | map"
    assert_same_elements(rewritten, build(), epochs=2)


def test_a_map_that_can_fail_stays_in_a_buffered_branch_that_is_cut_short():
    numbers = slices(["1", "2", "3", "bad"]).map(tf.strings.to_number).prefetch(1)
    pairs = Dataset.zip(numbers, Dataset.range(3)).map(lambda x, n: x * 2).batch(2)
    assert apply("batch-map", pairs).shape == "zip(slices | map | prefetch, range) | batch(2) | map"

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import (
    as_written,
    assert_batches,
    assert_both_fail,
    assert_close,
    batched,
    noise,
    split_of,
    whole,
)
from support.varying import assert_same_rows, batched_results, prepared, texts

from tfspeed.compiler.vectorize.ragged import layout

# The second batch of three has only empty rows.
LINES = texts("3 1 4 1 5", "", "2", "", "", "", "0 2 6", "5 3", "1 1 0 4 2 6 3", "4 4")
FULL = texts("3 1 4 1 5", "2", "0 2 6", "5 3", "1 1 0 4 2 6 3", "4 4", "6")
COUNTS = np.array([2, 0, 1, 3, 0, 1, 7, 1, 4, 2], "int32")
TABLE = noise(7, 2)


def numbers(line):
    return tf.strings.to_number(tf.strings.split(line), tf.int32)


def pairs(x):
    return tf.gather(TABLE, x)


def padded_to(x, length):
    return tf.pad(x, [[0, length - tf.shape(x)[0]]], constant_values=-1)


BODIES = {
    "elementwise": lambda x, n: (-x * 2, x + n, x * x, tf.where(x > n, x, n), x[:, None] * [1, 2] + [n, 0]),
    "two-lengths": lambda x, n: (x[1:] - x[:-1], x + x[:1], pairs(x) * pairs(x)[::-1]),
    "measures": lambda x, n: (tf.shape(x), tf.size(pairs(x)), tf.shape(pairs(x), tf.int64)),
    "slices": lambda x, n: (x[1:], x[:-1], x[-2:], x[2:4], x[3:1], x[::2], x[::-1], x[-2:0:-2], x[:99]),
    "own-bounds": lambda x, n: (x[:n], x[n:], x[-n:], x[n - 2 : n + 1], x[n::-1]),
    "inner-slices": lambda x, n: (
        pairs(x)[:, 1],
        pairs(x)[1:, ::-1],
        pairs(x)[..., None],
        tf.slice(x, [0], [-1]),
    ),
    "reverse": lambda x, n: (tf.reverse(x, [0]), tf.reverse(pairs(x), [1]), tf.reverse(pairs(x), [-2, 1])),
    "start-and-end": lambda x, n: (tf.concat([[8], x, [n, 9]], 0), tf.concat([x, x[::-1]], -1)),
    "side-by-side": lambda x, n: (
        tf.stack([x, -x], 1),
        tf.concat([pairs(x)] * 2, 1),
        tf.unstack(pairs(x), axis=1),
    ),
    "pad": lambda x, n: (tf.pad(x, [[1, n]], constant_values=7), tf.pad(pairs(x), [[0, 2], [1, 0]])),
    "to-a-length": lambda x, n: (
        padded_to(x, 8),
        padded_to(x[:4], 4),
        tf.pad(x, [[0, 4]])[:4],
        tf.concat([x, tf.zeros([8 - tf.size(x)], tf.int32)], 0),
    ),
    "reshape": lambda x, n: (
        tf.reshape(pairs(x), [-1]),
        tf.reshape(tf.tile(x, [2]), [-1, 2]),
        tf.squeeze(x[:, None], 1),
    ),
    "integer-reductions": lambda x, n: [
        f(x) for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_min, tf.reduce_max)
    ],
    "float-reductions": lambda x, n: [
        f(pairs(x), axis, keepdims=axis == 0)
        for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max)
        for axis in (None, 0, 1)
    ],
    "truth": lambda x, n: (tf.reduce_all(x > 0), tf.reduce_any(x > 4), tf.math.count_nonzero(x)),
    "encode": lambda x, n: (
        tf.one_hot(x, 5),
        tf.math.bincount(x, minlength=5, maxlength=5),
        tf.bitcast(x, tf.uint8),
    ),
    "mask": lambda x, n: (x[x > 1], tf.boolean_mask(pairs(x), x != n), tf.where(pairs(x) > 0)),
    "made-from-a-count": lambda x, n: (
        tf.range(n),
        tf.range(1, n + 2, 2),
        tf.fill([n], n),
        tf.ones_like(x),
        (tf.range(5) + n)[:n],
        tf.sequence_mask(tf.size(x), 6),
        tf.tile([n, 1], [n]),
    ),
    "branch": lambda x, n: tf.cond(tf.size(x) > n, lambda: x[n], lambda: tf.reduce_sum(x)),
    "branch-to-rows": lambda x, n: tf.cond(n > 1, lambda: (x[:n], pairs(x), n), lambda: (n[None], TABLE, -n)),
    "scans": lambda x, n: (
        tf.cumsum(x, exclusive=True),
        tf.math.cumprod(pairs(x), reverse=True),
        tf.cumsum(pairs(x), 1),
        tf.roll(x, n - 3, 0),
    ),
    "ties": lambda x, n: (
        tf.argsort(x % 2),
        tf.sort(tf.where(x > 4, np.nan, pairs(x)[:, 0])),
        *tf.math.top_k(tf.where(x > 1, -np.inf, 0.0), tf.minimum(n, tf.size(x))),
        tf.argmin(tf.concat([x % 2, [tf.int32.max]], 0)),
        tf.math.top_k([n, 1, 1, 2, n, 0, 7], n).indices,
    ),
    "scatter": lambda x, n: (
        tf.tensor_scatter_nd_update(x, (x % tf.size(x))[:, None], tf.range(tf.size(x))),
        tf.tensor_scatter_nd_add(TABLE, tf.stack([x, x % 2], 1), pairs(x)[:, 0]),
        tf.scatter_nd(x[:, None], pairs(x), [n + 7, 2]),
    ),
    "segments": lambda x, n: (
        tf.math.segment_sum(x, tf.cumsum(x)),
        tf.math.segment_max(-x, tf.cumsum(x)),
        tf.math.unsorted_segment_sum(pairs(x), x - 2, n + 5),
        tf.math.unsorted_segment_min([n, 1], [0, n], n + 1),
    ),
    "inner-axes": lambda x, n: (
        tf.split(tf.tile(pairs(x), [1, 2]), [1, 3], 1),
        tf.reshape(pairs(x), [2 * tf.size(x)]),
        tf.fill([n, 2], n),
        tf.compat.v1.where(x > n, pairs(x), -pairs(x)),
        tf.argmax(pairs(x), 1),
    ),
    "stateless-draws": lambda x, n: (
        tf.random.stateless_uniform(tf.shape(pairs(x)), [n, 1]),
        tf.random.stateless_uniform([n], [2, n], -n, 5, tf.int32),
    ),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_rule_stays_inside_each_row(body):
    assert_same_rows(lambda line, n: body(numbers(line), n), LINES, COUNTS)


def test_an_index_counts_from_its_own_row():
    def body(line, n):
        x = numbers(line)
        inside = n % tf.size(x)
        return (
            x[0],
            x[-1],
            x[inside],
            tf.gather(x, [[inside, 0]]),
            tf.gather(x, x % tf.size(x)),
            tf.slice(x, [inside], [1]),
        )

    assert_same_rows(body, FULL, whole(9, 7))


def test_padding_to_a_length_gives_a_static_shape_to_what_follows():
    def body(line):
        tokens = padded_to(tf.concat([[8], numbers(line)], 0), 9)
        return tokens[:-1], tf.cumsum(tokens[1:])

    assert_batches(body, LINES)


def checked(x):
    tf.debugging.assert_less(x, 6)
    return tf.size(x)


FAILURES = {
    "index": lambda x: x[1],
    "gather": lambda x: tf.gather(x, 1),
    "negative-gather": lambda x: tf.gather(x, -1),
    "table": lambda x: tf.reduce_sum(tf.gather(TABLE[:6], x)),
    "slice": lambda x: tf.slice(x, [1], [1]),
    "too-long-to-pad": lambda x: padded_to(x, 4),
    "only-measured": lambda x: tf.size(padded_to(x, 4)),
    "ensure-shape": lambda x: tf.ensure_shape(x, [3]),
    "half-a-pair": lambda x: tf.reduce_sum(tf.reshape(x, [-1, 2])),
    "lengths-clash": lambda x: tf.reduce_sum(x[1:] + x[2:]),
    "assertion": checked,
    "top-k": lambda x: tf.math.top_k(x, 2).values,
    "argmax": lambda x: tf.argmax(x[1:]),
    "scatter": lambda x: tf.reduce_sum(tf.tensor_scatter_nd_update(x, [[1]], [0])),
    "unsorted-ids": lambda x: tf.reduce_sum(tf.math.segment_sum(x, x)),
    "segment": lambda x: tf.reduce_sum(tf.math.unsorted_segment_sum(x, x // 2, tf.size(x))),
    "computed-shape": lambda x: tf.reduce_sum(tf.reshape(x, [tf.size(x) // 2, 2])),
}


@pytest.mark.parametrize("body", FAILURES.values(), ids=FAILURES)
def test_an_error_in_one_row_is_not_hidden_by_its_neighbours(body):
    assert_both_fail(lambda line: body(numbers(line)), FULL[:3])


def drawn(x):
    chances = tf.random.uniform(tf.shape(x), seed=1)
    limited = tf.random.uniform(tf.shape(x), 0, tf.size(x), tf.int32, seed=2)
    return [padded_to(row, 7) for row in (chances, limited, tf.random.shuffle(x, seed=3))]


def test_seeded_draws_of_any_length_stay_the_same():
    assert_batches(lambda line: drawn(numbers(line)), LINES)


def test_unseeded_draws_keep_their_distribution():
    def body(n):
        shuffled, number = (
            tf.random.shuffle(tf.range(n)),
            tf.random.uniform([], 1, tf.cast(n + 1, tf.int64), tf.int64),
        )
        return padded_to(shuffled, 3), number, padded_to(tf.random.uniform([n], 0, n, tf.int32), 3)

    [(orders, number, row)] = batched(body, np.tile(np.int32([3, 2]), 1200), size=2400).as_numpy_iterator()
    for values, kinds in ((orders[::2], 6), (orders[1::2], 2), (number[::2], 3), (row[1::2], 4)):
        counts = np.unique(values, axis=0, return_counts=True)[1]
        np.testing.assert_allclose(counts, [1200 / kinds] * kinds, atol=110)  # six standard deviations
    assert (np.sort(orders[1::2]) == [-1, 0, 1]).all()
    assert set(number[1::2]) == {1, 2}


def test_an_op_without_a_rule_for_rows_stays_per_example():
    cut = split_of(lambda line: tf.reduce_sum(tf.unique(numbers(line)).y) * 2, LINES)
    assert "Unique" in {op.type for op in cut.head}
    assert "Mul" in {op.type for op in cut.tail.ops}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("Cast", lambda x: tf.cast(pairs(x) * 1e3, tf.uint8)),
        ("ApproximateEqual", lambda x: tf.raw_ops.ApproximateEqual(x=pairs(x), y=pairs(x[:1]))),
    ],
)
def test_an_op_that_would_differ_on_joined_rows_stays_per_example(kind, body):
    cut = split_of(lambda line: tf.reduce_sum(tf.cast(body(numbers(line)), tf.int32)), FULL)
    assert kind in {op.type for op in cut.unbatchable}


def test_a_gather_that_forgives_a_bad_index_stays_per_example():
    def body(line):
        x = numbers(line)
        return tf.reduce_sum(tf.raw_ops.GatherNd(params=x, indices=x[:, None], bad_indices_policy="IGNORE"))

    assert "GatherNd" in {op.type for op in split_of(body, FULL).unbatchable}


def padded_batches(body, shape, padding):
    function, lines = prepared(body, LINES), tf.data.Dataset.from_tensor_slices(LINES)

    @as_written
    def padded(batch):
        return layout.to_padded(*batched_results(function, [batch]), shape, padding)

    return lines.batch(3).map(padded), lines.map(body).padded_batch(3, shape, padding)


@pytest.mark.parametrize(
    ("body", "shape", "padding"),
    [
        (numbers, [-1], -1),
        (tf.strings.split, [8], "<pad>"),
        (lambda line: pairs(numbers(line)), [-1, -1], 0.5),
        (lambda line: pairs(numbers(line)), [7, 3], 0.5),
    ],
)
def test_padded_rows_equal_a_padded_batch(body, shape, padding):
    for got, expected in zip(*padded_batches(body, shape, tf.constant(padding)), strict=True):
        assert_close(got, expected)


def test_a_row_longer_than_its_padded_size_is_the_error_of_a_padded_batch():
    for version in padded_batches(numbers, [6], tf.constant(0)):
        with pytest.raises(tf.errors.DataLossError, match="pad to a smaller size"):
            list(version)

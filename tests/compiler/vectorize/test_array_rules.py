import numpy as np
import pytest
import tensorflow as tf
from support.oracle import assert_batches, assert_both_fail, has_loop, noise, split_of, whole

SQUARES = noise(7, 3, 3)
ROWS = noise(7, 3, seed=1)
PLACES = whole(3, 7)
TABLE = noise(3, 3, seed=2)

ONE_OPERAND = {
    "unary": lambda x: tf.tanh(tf.exp(x)),
    "cast": lambda x: tf.cast(x * 100, tf.int32),
    "bitcast": lambda x: tf.bitcast(x, tf.uint8),
    "constant-of-higher-rank": lambda x: x[0] + noise(2, 3, 3),
    "many-axes": lambda x: tf.reshape(x, [3, 1, 3, 1, 1]) * noise(1, 2, 1, 2, 2),
    "many-alternating-axes": lambda x: (
        tf.reshape(x, [1, 3, 1, 3, 1]) * noise(2, 1, 2, 1, 2),
        tf.broadcast_to(tf.reshape(x, [1, 3, 1, 3, 1]), [2, 3, 2, 3, 2]),
    ),
    "nearly-equal": lambda x: tf.raw_ops.ApproximateEqual(x=x, y=TABLE, tolerance=0.5),
    "old-select": lambda x: tf.compat.v1.where(x[:, 0] > 0, x, -x),
    "clip": lambda x: tf.raw_ops.ClipByValue(t=x, clip_value_min=x[0, 0] - 1, clip_value_max=1.0),
    "bias": lambda x: tf.nn.bias_add(x, x[0]),
    "bias-channels-first": lambda x: tf.nn.bias_add(tf.stack([x, -x]), x[0], "NCW"),
    "add-n": lambda x: tf.add_n([x, TABLE, x]),
    "softmax": lambda x: tf.nn.softmax(x, axis=0),
    "argmax": lambda x: (tf.argmax(x), tf.argmin(x, -1)),
    "scan": lambda x: (tf.cumsum(x), tf.math.cumprod(x, -1, exclusive=True, reverse=True)),
    "sort": lambda x: (tf.sort(x, 0), tf.argsort(x, direction="DESCENDING")),
    "top-k": lambda x: tf.math.top_k(x, 2),
    "search": lambda x: (tf.searchsorted([-0.5, 0.0, 0.5], x[0]), tf.searchsorted(tf.sort(x), x, "right")),
    "norm": lambda x: (tf.norm(x), tf.nn.l2_loss(x), tf.math.reduce_std(x)),
    "reshape": lambda x: (tf.reshape(x, [-1]), tf.squeeze(x[None, :1]), tf.expand_dims(x, -2)),
    "empty": lambda x: tf.reshape(x[:0], [3, 0]),
    "transpose": tf.transpose,
    "reverse": lambda x: (tf.reverse(x, [0]), x[:, ::-1]),
    "tile": lambda x: (tf.tile(x, [2, 1]), tf.repeat(x, 2, axis=1)),
    "pad": lambda x: (tf.pad(x, [[1, 0], [0, 2]], constant_values=7), tf.pad(x, [[1, 1], [2, 0]], "REFLECT")),
    "broadcast": lambda x: (tf.broadcast_to(x[0], [2, 3, 3]), tf.fill([2, 3], x[0, 0])),
    "stack": lambda x: (tf.stack([x, TABLE], -1), tf.stack([x, x], 0), tf.unstack(x, axis=1)),
    "concat": lambda x: (tf.concat([x, TABLE], 0), tf.concat([TABLE, x], -1)),
    "split": lambda x: (tf.split(x, 3), tf.split(x, [1, -1], axis=-1)),
    "slices": lambda x: (x[1], x[..., -1], x[None, 1:, ::2], tf.slice(x, [1, 0], [-1, 2])),
    "depth": lambda x: tf.nn.depth_to_space(tf.tile(x[None, :, :, None], [1, 1, 1, 4]) * [1, 2, 3, 4], 2),
    "roll": lambda x: tf.roll(x, [1, 2], [0, -1]),
    "matmul": lambda x: (
        x @ TABLE,
        tf.matmul(TABLE, x),
        tf.matmul(x, x, True),
        tf.matmul(x, TABLE, False, True),
    ),
    "matmul-stacks": lambda x: tf.matmul(x, tf.stack([x, -x])),
    "tensordot": lambda x: (tf.tensordot(x, TABLE, 1), tf.linalg.matvec(x, x[0])),
    "einsum": lambda x: (tf.einsum("ab,bc->ca", x, TABLE), tf.einsum("...a,...a->...", x, x)),
    "einsum-that-broadcasts": lambda x: tf.einsum("...a,...a->...", x, x[0]),
    "empty-strings": lambda x: tf.zeros([0, 2], tf.string),
    "square-matrices": lambda x: (
        tf.linalg.inv(x + 3 * tf.eye(3)),
        tf.linalg.diag_part(x),
        tf.linalg.diag(x[0]),
    ),
    "constant-result": lambda x: (tf.constant([1, 2]), tf.shape(x)),
}


@pytest.mark.parametrize("name", ONE_OPERAND)
def test_an_op_stays_inside_each_example(name):
    assert_batches(ONE_OPERAND[name], SQUARES)


@pytest.mark.parametrize("axis", [0, -1, (0, 1), None, ()])
def test_a_reduction_stays_inside_each_example(axis):
    assert_batches(lambda x: (tf.reduce_mean(x, axis), tf.reduce_max(x, axis, keepdims=True)), SQUARES)


def test_operands_of_different_rank_broadcast_by_their_last_axes():
    assert_batches(
        lambda x, row, i: (x - row, row * tf.cast(i, tf.float32), tf.where(i > 0, x, row)),
        SQUARES,
        ROWS,
        PLACES,
    )


WITH_AN_INDEX = {
    "one-hot": lambda x, i: (tf.one_hot(i, 3), tf.one_hot([i, 1], 3, axis=0)),
    "gather": lambda x, i: (tf.gather(x, i), tf.gather(x, [i, 0], axis=1), tf.gather(x, [2, 0], axis=-1)),
    "gather-from-a-table": lambda x, i: (tf.gather(TABLE, i), tf.gather(TABLE, [i, 0], axis=1)),
    "gather-with-batch-dims": lambda x, i: tf.gather(x, [[i], [0], [1]], batch_dims=1),
    "gather-nd": lambda x, i: (
        tf.gather_nd(x, [[i, 1], [0, i]]),
        tf.gather_nd(TABLE, [i]),
        tf.gather_nd(x, [[1]]),
    ),
    "scatter": lambda x, i: (
        tf.tensor_scatter_nd_update(x, [[i, 0]], [9.0]),
        tf.scatter_nd([[i]], x[:1], [4, 3]),
    ),
    "slice": lambda x, i: tf.slice(x, [i % 2, i], [2, 1]),
    "slice-of-a-table": lambda x, i: tf.slice(TABLE, [i, 0], [1, 3]),
    "index-of-a-table": lambda x, i: (tf.constant(TABLE)[i], tf.constant(TABLE)[::-1, i]),
    "index": lambda x, i: (x[i], x[::-1, i - 3], x[None, i, 1:]),
    "range-of-fixed-length": lambda x, i: tf.ensure_shape(x[i % 2 : i % 2 + 2], [2, 3]),
    "roll": lambda x, i: tf.roll(x, [i, -i - 4], [0, 1]),
    "bincount": lambda x, i: tf.raw_ops.DenseBincount(
        input=tf.stack([i, 1, i]), size=3, weights=tf.zeros([0])
    ),
    "segments": lambda x, i: tf.math.unsorted_segment_sum(x, [i, 1, i - 1], 3),
}


@pytest.mark.parametrize("name", WITH_AN_INDEX)
def test_each_example_uses_its_own_index(name):
    assert_batches(WITH_AN_INDEX[name], SQUARES, PLACES)


@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize(
    "body",
    [
        lambda x, i: x[i],
        lambda x, i: tf.gather(x, i),
        lambda x, i: tf.gather(TABLE, i),
        lambda x, i: tf.gather_nd(x, [i]),
        lambda x, i: tf.slice(x, [i, 0], [1, 3]),
        lambda x, i: tf.slice(x, [0, i], [1, 3]),
        lambda x, i: tf.tensor_scatter_nd_update(x, [[i, 0]], [9.0]),
    ],
)
def test_an_index_out_of_range_fails_and_reads_no_neighbour(body, bad):
    assert_both_fail(body, SQUARES, np.array([0, bad, 0, 0, 0, 0, 0], "int32"))


def test_a_size_that_depends_on_the_example_is_not_batched():
    cut = split_of(lambda x, i: tf.reduce_sum(tf.slice(x, [0, 0], [i, i])) * 2, SQUARES, PLACES)
    assert "Slice" in {op.type for op in cut.head}
    assert [op.type for op in cut.tail.ops if op.type == "Mul"] == ["Mul"]


def test_an_op_without_a_rule_is_looped_where_that_keeps_earlier_ops_batched():
    cut = split_of(lambda x: tf.linalg.svd(tf.tanh(x * 2 + 1), compute_uv=False) * 2, SQUARES)
    assert not cut.head
    assert [op.type for op in cut.unbatchable] == ["Svd"]


def test_a_window_that_is_proven_to_fit_is_batched_and_needs_no_check():
    def body(x):
        corner = tf.random.uniform([2], 0, 2, tf.int32, seed=1)
        return x[corner[0] : corner[0] + 2, corner[1] : 2 + corner[1]], tf.image.random_crop(
            x, [2, 2], seed=2
        )

    assert_batches(body, SQUARES)
    crop = split_of(lambda x: tf.image.random_crop(x, [2, 2]), SQUARES)
    assert "Assert" not in {op.type for op in crop.tail.ops}


def test_a_window_that_may_run_past_the_end_stays_per_example():
    def body(x):
        top = tf.random.uniform([], 0, 3, tf.int32)
        return tf.reduce_sum(x[:, top : top + 2])

    assert "StridedSlice" in {op.type for op in split_of(body, SQUARES).head}


@pytest.mark.parametrize(
    "body", [lambda table, i: table[i], lambda table, i: tf.slice(table, [i, 0], [2, 2])]
)
def test_a_table_is_not_repeated_for_each_example(body):
    table = tf.constant(noise(1000, 4))
    tail = split_of(lambda i: body(table, i), PLACES).tail
    assert all(1000 not in value.shape for op in tail.ops for value in op.outputs)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: tf.cumsum(x, axis=-3),
        lambda x: tf.cumsum(x[0, 0], axis=-1),
        lambda x: tf.roll(x, 1, axis=2),
        lambda x: tf.raw_ops.ClipByValue(t=x, clip_value_min=x[0], clip_value_max=x[1]),
    ],
)
def test_an_op_that_fails_for_every_example_is_left_to_fail(body):
    assert split_of(body, SQUARES).unbatchable


@pytest.mark.parametrize(
    "body",
    [
        lambda x: tf.argmax(tf.reshape(x, [1, 1, 1, 1, 1, 3, 3])),
        lambda x: tf.pad(tf.reshape(x, [1, 1, 1, 3, 3]), [[1, 0]] * 5, "SYMMETRIC"),
        lambda x: tf.gather_nd(x, tf.cast(x[0, :1] > 0, tf.int16)),
        lambda x: x[0] == x[0, :2],
    ],
)
def test_a_use_that_would_fail_on_a_batch_only_is_not_batched(body):
    assert split_of(body, SQUARES).unbatchable


@pytest.mark.parametrize("size", [1, 45])
def test_a_float_that_does_not_fit_an_integer_is_cast_as_it_was_alone(size):
    floats = noise(160, size) * 1e5
    floats[::5], floats[::7], floats[80:] = np.nan, -np.inf, np.abs(noise(80, size)) * 127
    assert_batches(
        lambda x: (
            [tf.cast(x, dtype) for dtype in (tf.uint8, tf.int16, tf.uint32)]
            + [tf.saturate_cast(x, dtype) for dtype in (tf.uint8, tf.int8)]
            + [tf.cast(tf.clip_by_value(x, 0, 256), tf.uint8), tf.cast(tf.cast(x, tf.float16), tf.uint16)]
        ),
        floats,
        size=80,
    )


def test_a_cast_of_clipped_pixels_needs_no_check():
    def body(x):
        return tf.saturate_cast(x, tf.uint8), tf.cast(tf.round(tf.clip_by_value(x, 0, 255)), tf.uint8)

    assert not has_loop(body, SQUARES)


def test_a_clip_passes_over_a_limit_that_is_not_a_number():
    def body(x):
        limits = (x[0, 0], x[0, 1]), (x[::-1], x[:, ::-1]), (np.nan, 0.0)
        return [tf.raw_ops.ClipByValue(t=x, clip_value_min=low, clip_value_max=high) for low, high in limits]

    assert_batches(body, np.where(whole(3, 7, 3, 3), SQUARES, np.float32("nan")))


def test_a_shift_beyond_32_bits_rolls_as_far_as_it_did():
    assert_batches(lambda x, i: tf.roll(x, i, 0), SQUARES, 2**32 + np.arange(7) * 2**31)
    assert split_of(lambda x, i: tf.roll(x, [i, i], [0, 0]), SQUARES, PLACES).unbatchable


def test_segments_without_values_may_have_any_ids():
    assert_batches(lambda x, i: tf.math.unsorted_segment_sum(x[:, :0], [i, 5, 0], 3), SQUARES, PLACES)


def test_a_window_may_be_given_as_two_vectors():
    def body(x):
        corner = tf.random.uniform([2], 0, 2, tf.int32, seed=1)
        return tf.reduce_sum(tf.strided_slice(x, corner, corner + tf.constant([2, 1])), axis=0)

    assert_batches(body, SQUARES)

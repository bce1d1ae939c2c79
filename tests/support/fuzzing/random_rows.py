"""Pipelines on values of varying length, composed at random: rows of tokens, loops over them, and pairs."""

import random

import numpy as np
import tensorflow as tf

from support.fuzzing.random_arithmetic import odd_numbers
from support.oracle import as_written, whole
from support.pipelines import Dataset, slices

ROWS, LONGEST, ANCHORS = 40, 6, 2050


def tokens_and_lengths(dice):
    lengths = [dice.randint(1 if row < ROWS // 2 else 0, LONGEST) for row in range(ROWS)]
    return slices(whole(7, ROWS, LONGEST, seed=dice.randrange(99)), np.array(lengths, "int32"))


def size(x):
    return tf.shape(x)[0]


def fitted(x, length):
    return tf.pad(x[:length], [[0, length - size(x[:length])]], constant_values=-1)


# Each takes a row, an earlier one and a small number. Some fail for an empty row, or for rows that differ.
ROW_STEPS = (
    lambda x, y, n: x * 2 - n,
    lambda x, y, n: x[: size(y)] + y[: size(x)],
    lambda x, y, n: tf.concat([y[:n], [n], x], 0),
    lambda x, y, n: x[n - 2 :],
    lambda x, y, n: x[::-2],
    lambda x, y, n: tf.boolean_mask(x, x % 3 != n),
    lambda x, y, n: tf.pad(x, [[n % 2, 1]]),
    lambda x, y, n: tf.cumsum(x, exclusive=True),
    lambda x, y, n: tf.argsort(x % 3),
    lambda x, y, n: tf.math.top_k(x, tf.minimum(n, size(x))).values,
    lambda x, y, n: tf.roll(x, n, 0),
    lambda x, y, n: tf.unique(x).y,
    lambda x, y, n: tf.gather(tf.pad(x, [[0, 1]]), y % (size(x) + 1)),
    lambda x, y, n: tf.tensor_scatter_nd_update(tf.pad(x, [[3, 0]]), y[:, None] % 3, y),
    lambda x, y, n: tf.math.segment_sum(x, tf.cumsum(x % 2)),
    lambda x, y, n: tf.math.unsorted_segment_max(x, x % 4 - 1, 3 + n),
    lambda x, y, n: tf.reshape(tf.stack([x, -x], 1), [2 * size(x)]),
    lambda x, y, n: tf.cond(size(x) > n, lambda: x[1:], lambda: tf.concat([y, [x[0]]][: 2 - (x is y)], 0)),
    lambda x, y, n: tf.range(tf.reduce_sum(x % 2)) + tf.argmax(tf.pad(y, [[0, 1]]), output_type=tf.int32),
    lambda x, y, n: tf.random.stateless_uniform(tf.shape(x), [n, size(y)], 0, n + 1, tf.int32),
    lambda x, y, n: x + tf.random.uniform(tf.shape(x), 0, 5, tf.int32, seed=1),
    lambda x, y, n: tf.random.shuffle(x, seed=2),
    lambda x, y, n: tf.compat.v1.where(x > n, x, y),
)


def on_rows(dice):
    steps = [(dice.choice(ROW_STEPS), dice.randrange(9)) for _ in range(dice.randint(1, 4))]

    def body(x, n):
        rows = [x]
        for step, earlier in steps:
            rows.append(step(rows[-1], rows[earlier % len(rows)], n))
        return rows[-1], n

    return as_written(body)


def of_tokens(dice):
    rows = tokens_and_lengths(dice).map(as_written(lambda x, n: (x[:n], x[0] % 4))).map(on_rows(dice))
    if dice.random() < 0.4:
        rows = rows.filter(as_written(lambda x, n: size(x) != n))
    if dice.random() < 0.4:
        rows = rows.shuffle(7, 1, reshuffle_each_iteration=False)
    rows = rows.map(on_rows(dice)) if dice.random() < 0.6 else rows
    batch, ending = dice.choice([4, 7, 16]), dice.randrange(4)
    if ending == 0:
        return rows.map(as_written(lambda x, n: (fitted(x, 5), n))).batch(batch, dice.random() < 0.5)
    if ending == 1:
        return rows.flat_map(as_written(lambda x, _: Dataset.from_tensor_slices(x))).batch(batch)
    return rows.padded_batch(batch)


def next_row(dice, depth=2):
    """Return a function of the carried row, a new one and a carried number that gives the row to carry on."""
    first, second = (next_row(dice, depth - 1) if depth else lambda row, new, n: row for _ in range(2))
    limit = dice.randint(3, 9)
    return dice.choice(
        [
            *[lambda row, new, n: tf.concat([first(row, new, n), new], 0)] * 2,
            lambda row, new, n: tf.concat([first(row, new, n), tf.fill([size(new) % 3], n), [-1]], 0),
            lambda row, new, n: first(row, new, n)[-limit:],
            lambda row, new, n: first(row, new, n)[n % 4 :],
            lambda row, new, n: tf.range(size(new)) + n,
            *[
                lambda row, new, n: tf.cond(
                    size(row) + size(new) > limit, lambda: first(new[:2], new, n), lambda: second(row, new, n)
                )
            ]
            * 2,
            lambda row, new, n: tf.cond(n % 3 == 0, lambda: first(row, new, n), lambda: second(row, new, n)),
        ]
    )


def of_loops(dice):
    change, limit = next_row(dice), dice.randint(2, 12)
    seen = dice.choice([lambda row: row, lambda row: row[::-1], lambda row: tf.concat([row, [7]], 0)[1:]])
    shown = dice.choice(
        [lambda row: fitted(seen(row), 4)] * 3 + [lambda row: tf.pad(row, [[0, 14 - size(row)]])[:4]]
    )

    def step(state, new):
        row = change(state[0], new, state[1])
        return (row, (state[1] + size(row)) % 11), shown(state[0] if limit % 2 else row)

    first = tf.constant([5, 6]), tf.constant(1)
    if dice.random() < 0.3:
        return (
            tokens_and_lengths(dice)
            .map(as_written(lambda x, n: x[:n]))
            .scan(first, as_written(step))
            .batch(8)
        )

    def loop(tokens, lengths):
        def body(i, state, rows):
            following, item = step(state, tokens[i][: lengths[i]])
            return (
                i + 1,
                following,
                tf.cond(size(state[0]) < limit, lambda: rows.write(rows.size(), item), lambda: rows),
            )

        rows = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[4])
        shapes = tf.TensorShape([]), (tf.TensorShape([None]), tf.TensorShape([])), None
        _, state, rows = tf.while_loop(lambda i, *_: i < size(tokens), body, (0, first, rows), shapes)
        return *state, rows.stack()

    return tokens_and_lengths(dice).batch(dice.choice([17, 20])).map(as_written(loop))


# Each takes the matrix so far, the long table and the short list, which broadcast against it.
PAIR_STEPS = (
    lambda m, a, b: tf.minimum(a, b) - m,
    lambda m, a, b: tf.maximum(m, 0.0) * b,
    lambda m, a, b: m / a,
    lambda m, a, b: m / (b + 0.5),
    lambda m, a, b: tf.where(m > b, m, tf.zeros_like(m)),
    lambda m, a, b: tf.abs(m - a) * 3 + b,
    lambda m, a, b: tf.reduce_max(tf.stack([m, m * m], -1), -1),
    lambda m, a, b: m - tf.reduce_max(m, 0, keepdims=True),
    lambda m, a, b: tf.cast(m == tf.reduce_min(m, 1, keepdims=True), tf.float32) + b,
)


def of_pairs(dice):
    table = (whole(9, ANCHORS, seed=dice.randrange(99)) + 1).astype("float32") / 7
    lists = whole(9, 12, 20, seed=dice.randrange(99)).astype("float32") / 7
    for row in lists[6:]:
        row[dice.randrange(3)] = dice.choice(odd_numbers("float32").tolist())
    lengths = np.array([*(dice.choice([1, 3, 8, 9, 20]) for _ in range(11)), dice.choice([0, 2])], "int32")
    steps, axis = [dice.choice(PAIR_STEPS) for _ in range(dice.randint(1, 3))], dice.randrange(2)
    endings = dice.sample(
        [tf.argmax, tf.argmin, tf.reduce_max, tf.reduce_min, lambda m, n: tf.reduce_any(m > 0.5, n)], 2
    )

    def body(numbers, length):
        a, b = tf.expand_dims(table, axis), tf.expand_dims(numbers[:length], 1 - axis)
        matrix = a - b
        for step in steps:
            matrix = step(matrix, a, b)
        picked = tf.gather(numbers[:length], tf.argmax(matrix, axis))
        return picked, *(ending(matrix, along) for ending in endings for along in (0, 1))

    return slices(lists, lengths).map(as_written(body))


def pipeline(seed):
    kinds = (of_tokens, of_tokens, of_loops, of_tokens, of_loops, of_pairs)
    return kinds[seed % len(kinds)](random.Random(seed))

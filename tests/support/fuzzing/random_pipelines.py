"""Pipelines composed at random. The same seed builds the same pipeline again, with state of its own."""

import itertools
import random

import keras
import numpy as np
import tensorflow as tf

from support.fuzzing import random_rows
from support.fuzzing.random_arithmetic import SHAPES, late_oddities, odd_numbers
from support.fuzzing.random_arithmetic import arithmetic as random_arithmetic
from support.fuzzing.random_functions import random_function
from support.oracle import as_written, noise
from support.pipelines import Dataset, slices

ROWS, ODD_ROWS = 23, 48


def source(dice):
    """Elements are a number that tells examples apart, and a small image."""
    rows = slices(np.arange(ROWS), np.abs(noise(ROWS, 4, 4, 3, seed=dice.randrange(99))))
    if dice.random() < 0.2:
        return Dataset.range(3).interleave(as_written(lambda k: arithmetic(rows.skip(7 * k), dice)), 2)
    return rows


def map_with(rows, dice, body, in_turn=False):
    calls = None if in_turn else dice.choice([None, None, 2])
    return rows.map(as_written(body), num_parallel_calls=calls)


def arithmetic(rows, dice):
    factor = dice.choice([0.5, 0.9])
    return map_with(rows, dice, lambda i, x: (i + 1, tf.tanh(x * factor)))


def any_function(rows, dice):
    sample = random_function(dice.randrange(1 << 20), steps=3, rows=ROWS)

    def body(i, x):
        results = sample.body(*(tf.gather(array, i % ROWS) for array in sample.arrays))
        numbers = (tf.strings.length(r) if r.dtype == tf.string else r for r in results)
        return i, x + sum(tf.reduce_sum(tf.tanh(tf.cast(n, tf.float32))) / 99 for n in numbers)

    return map_with(rows, dice, body, in_turn=True)


def seeded_draw(rows, dice):
    seed = dice.randrange(1, 99)
    return map_with(rows, dice, lambda i, x: (i, x + tf.random.uniform([], seed=seed)), in_turn=True)


def keras_layer(rows, dice):
    kind = dice.choice([keras.layers.RandomFlip, lambda seed: keras.layers.RandomContrast(0.3, seed=seed)])
    layer = kind(seed=dice.randrange(99))
    return map_with(rows, dice, lambda i, x: (i, layer(x)), in_turn=True)


def bad_row(rows, dice):
    bad = dice.randrange(ROWS + 5)

    def body(i, x):
        text = tf.where(i == bad, "n/a", "0.5")
        return i, x * tf.strings.to_number(text)

    rows = map_with(rows, dice, body)
    return rows.ignore_errors() if dice.random() < 0.4 else rows


def keep_some(rows, dice):
    every = dice.randint(2, 5)
    return rows.filter(as_written(lambda i, x: i % every != 1))


def shuffle(rows, dice):
    return rows.shuffle(dice.choice([3, 50]), dice.randrange(1, 99), dice.random() < 0.7)


def zip_with_another(rows, dice):
    other = dice.choice(
        [
            lambda: dice.choice([arithmetic, seeded_draw, bad_row, shuffle])(source(dice), dice),
            lambda: Dataset.from_tensors((np.int64(1), noise(4, 4, 3))).repeat(),
        ]
    )()
    return map_with(Dataset.zip(rows, other), dice, lambda a, b: (a[0] + b[0], a[1] - b[1]))


def concatenate(rows, dice):
    return rows.concatenate(dice.choice([arithmetic, seeded_draw])(source(dice), dice).take(5))


def mix(rows, dice):
    other = dice.choice([arithmetic, seeded_draw, shuffle])(source(dice), dice)
    return Dataset.sample_from_datasets([rows, other], seed=dice.randrange(1, 99))


def shuffle_and_repeat(rows, dice):
    """tf.data fuses the two, unless something stands between them."""
    between = dice.choice([arithmetic, bad_row, do_nothing])
    return between(shuffle(rows, dice), dice).repeat(2)


def do_nothing(rows, dice):
    return dice.choice([rows.take(-1), rows.skip(0), rows.repeat(1), rows.prefetch(0), rows.shard(1, 0)])


def twice(rows, dice):
    return rows.concatenate(rows)


def two_views(rows, dice):
    views = dice.choice([seeded_draw, arithmetic])(rows, dice)
    return map_with(Dataset.zip(views, views), dice, lambda a, b: (a[0] + b[0], a[1] - b[1] / 2))


def repeat(rows, dice):
    return rows.repeat(2)


def take(rows, dice):
    return rows.take(dice.randint(3, 25))


def skip_errors(rows, dice):
    return rows.ignore_errors()


def work_on_batches(batches, dice):
    """As behind a Keras loader. The division fails on one example, which may be in a skipped batch."""
    bad = dice.randrange(2 * ROWS)
    picked = dice.choice([batches, batches.skip(dice.randint(1, 2)), batches.shard(2, dice.randrange(2))])
    number = dice.choice([lambda i: i, lambda i: 99 // (i - bad)])
    return map_with(picked, dice, lambda i, x: (number(i), tf.image.resize(x, [2, 2])))


STEPS = (
    *(arithmetic, any_function, seeded_draw, keras_layer, bad_row) * 2,
    *(keep_some, shuffle) * 2,
    zip_with_another,
    concatenate,
    mix,
    shuffle_and_repeat,
    do_nothing,
    twice,
    two_views,
    repeat,
    take,
    lambda rows, dice: rows.skip(dice.randint(1, 5)),
    lambda rows, dice: rows.shard(2, dice.randrange(2)),
    skip_errors,
)
AROUND_ERRORS = (
    arithmetic,
    any_function,
    seeded_draw,
    keras_layer,
    keep_some,
    shuffle,
    shuffle_and_repeat,
    repeat,
)


def of_stages(seed, dice):
    """Many kinds of stage, with draws and bad examples."""
    rows = source(dice)
    steps = dice.choices(STEPS, k=dice.randint(2, 5))
    last = dice.choices([arithmetic, shuffle, take, skip_errors], k=dice.random() < 0.3)
    if seed % 4 == 2:
        # Skipped errors meet draws and buffers too seldom by chance.
        steps = dice.choices(AROUND_ERRORS, k=dice.randint(2, 4))
        steps.insert(dice.randint(0, len(steps)), bad_row)
        (steps if dice.random() < 0.5 else last).append(skip_errors)
    for position, step in enumerate(steps):
        # As written, tf.data reads ahead of an early stop, which moves a layer's seed on by chance.
        racy = step is keras_layer and {take, zip_with_another, two_views}.intersection(
            steps[position:] + last
        )
        step = seeded_draw if racy else step
        # Seeded draws start anew with each pass, so for them that shows only in a repetition.
        later = itertools.dropwhile(lambda other: other not in (take, zip_with_another), steps[position:])
        racy = step in (seeded_draw, two_views) and {twice, repeat, shuffle_and_repeat}.intersection(later)
        rows = arithmetic(rows, dice) if racy else step(rows, dice)
    batch = dice.choice([rows.batch, rows.batch, rows.batch, rows.padded_batch])
    rows = batch(dice.choice([3, 4, 5]), drop_remainder=dice.random() < 0.3)
    rows = last[0](rows, dice) if last else rows
    return work_on_batches(rows, dice) if seed % 5 == 1 else rows


def batched(rows, dice, batch=Dataset.batch):
    rows = (
        rows.shuffle(9, dice.randrange(1, 99), reshuffle_each_iteration=False)
        if dice.random() < 0.15
        else rows
    )
    return batch(rows, dice.choice([16, 16, 24, 24, 48, 48, 20]), drop_remainder=dice.random() < 0.2)


def of_floats(seed, dice):
    """Arithmetic in one map or several, on data whose odd numbers come late."""
    shape, stored = (
        dice.choice(SHAPES),
        dice.choice(["uint8"] * 2 + ["float32"] * 4 + ["int32", "float64", "float16"]),
    )
    dtype = stored if stored.startswith("float") else "float32"
    rows = slices(*(late_oddities(dice, ODD_ROWS, dice.choice([shape, shape, ()]), stored) for _ in range(2)))
    if dice.random() < 0.2:
        # Read back from bytes, they are worth a cache, and nothing is known of their range.
        parts = rows.element_spec
        rows = rows.map(as_written(lambda *row: tuple(map(tf.io.serialize_tensor, row))))
        rows = rows.map(as_written(lambda *row: tuple(map(parsed, row, parts))))
    first = random_arithmetic(
        dice.random(), dice.choice([1, 1, 1, 2, 2, 2, 3, 5]), endings=(alone := dice.random() < 0.75)
    )
    scale = 255 if stored == "uint8" and dice.random() < 0.8 else 1
    rows = map_with(rows, dice, lambda *row: first(*(tf.cast(part, dtype) / scale for part in row)))
    if alone:
        return batched(rows, dice)
    if dice.random() < 0.25:
        limit = dice.choice([0, 0, 0.5, 1])
        rows = rows.filter(as_written(lambda x, *_: tf.reshape(x, [-1])[0] >= limit))
    second = random_arithmetic(dice.random(), dice.choice([1, 1, 1, 2]), endings=True)
    if dice.random() < 0.25:
        return batched(rows, dice).map(as_written(lambda x, *_: second(tf.reshape(x, [-1])[:1], x[0])))
    return batched(map_with(rows, dice, second), dice)


def parsed(text, spec):
    return tf.ensure_shape(tf.io.parse_tensor(text, spec.dtype), spec.shape)


def of_integers(seed, dice):
    """Each type's extremes, through the ops whose edges XLA could define in another way."""
    dtype = dice.choice(["uint8", "uint8", "int8", "int16", "uint16", "int32", "int32", "uint32", "int64"])
    shape, operands = dice.choice(SHAPES), odd_numbers(dtype).tolist()
    binary = (tf.add, tf.subtract, tf.multiply, tf.maximum, tf.bitwise.bitwise_xor, tf.bitwise.left_shift)
    binary += (tf.bitwise.right_shift, tf.math.floordiv, tf.math.floormod, tf.truncatediv)
    steps = [(dice.choice(binary), dice.choice([None, *operands])) for _ in range(dice.randint(1, 3))]
    to, depth = (
        dice.choice(["float32", "float64", "uint8", "int32", "int64", "bool"]),
        dice.choice([3, 256, 300]),
    )
    ending = dice.choice(
        [
            lambda x: tf.cast(x, to),
            lambda x: tf.one_hot(
                tf.cast(x, dtype if dtype in ("uint8", "int8", "int32") else "int64"), depth
            ),
            lambda x: [
                reduce(tf.cast(x, "int32")) for reduce in (tf.reduce_sum, tf.reduce_min, tf.reduce_prod)
            ],
            lambda x: tf.cast(tf.cast(x, "float32") / 255 * 255, dtype),
            lambda x: tf.gather(np.arange(256) * 3, tf.cast(tf.cast(x, "uint8"), "int32")),
        ]
    )

    def body(x, y):
        for operation, operand in steps:
            # The processor traps where the least integer is divided by -1.
            divides = operation in binary[-3:]
            other = y if operand is None else tf.constant(operand, dtype)
            x = operation(x, tf.maximum(other, 1) if divides and operand in (None, 0, -1) else other)
        return x, *tf.nest.flatten(ending(x))

    rows = slices(*(late_oddities(dice, ODD_ROWS, shape, dtype) for _ in range(2)))
    return batched(map_with(rows, dice, body), dice)


def of_rows(seed, dice):
    """Rows of any length, some of the later ones empty."""
    lengths = [dice.randint(1 if row < ODD_ROWS // 2 else 0, 3) for row in range(ODD_ROWS)]
    table = late_oddities(dice, ODD_ROWS, (3,), "float32")
    rows = slices(table, np.array(lengths, "int32"))
    if dice.random() < 0.5:
        texts = [" ".join(map(str, row[:length])) for row, length in zip(table, lengths, strict=True)]
        rows = slices(np.array(texts, object), np.array(lengths, "int32"))
    change = dice.choice([tf.identity, tf.sqrt, tf.math.log, tf.tanh, tf.nn.relu, lambda x: x / 3 * 3])
    reduce = dice.choice(
        [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod, None, None]
    )
    ending = dice.choice([tf.identity, tf.identity, lambda x: x > 0, lambda x: tf.cast(x, tf.int32)])

    def body(row, length):
        values = tf.strings.to_number(tf.strings.split(row)) if row.dtype == tf.string else row[:length]
        values = change(values)
        return ending(values if reduce is None else reduce(values - 0.5)), tf.size(values)

    return batched(
        map_with(rows, dice, body), dice, Dataset.padded_batch if reduce is None else Dataset.batch
    )


def with_options(dataset, dice):
    options = tf.data.Options()
    optimization = options.experimental_optimization
    owner, name, value = dice.choice(
        [
            *[(optimization, "apply_default_optimizations", False)] * 4,
            *(
                (optimization, name, True)
                for name in ("map_fusion", "map_and_filter_fusion", "filter_fusion")
            ),
            *((optimization, name, False) for name in ("map_and_batch_fusion", "shuffle_and_repeat_fusion")),
            *((optimization, name, False) for name in ("map_parallelization", "noop_elimination")),
            (options.autotune, "enabled", False),
            (options.threading, "private_threadpool_size", 1),
            (options.threading, "max_intra_op_parallelism", 1),
            (options, "deterministic", True),
        ]
    )
    setattr(owner, name, value)
    return dataset.with_options(options)


KINDS = (of_stages, of_rows, *(of_floats, of_floats, of_integers) * 3)


def has_state(seed):
    """Whether the pipeline's next epoch may differ from its first."""
    return seed >= 0 and KINDS[seed % len(KINDS)] is of_stages


def pipeline(seed):
    if seed < 0:
        return random_rows.pipeline(-seed)
    dice = random.Random(seed)
    dataset = KINDS[seed % len(KINDS)](seed, dice)
    return with_options(dataset, dice) if dice.random() < 0.3 else dataset

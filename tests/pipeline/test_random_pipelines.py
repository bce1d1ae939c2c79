"""All passes at once, with no verifier behind them, on pipelines composed at random.

Set TFSPEED_TEST_SEEDS to a range such as 1000:1300 to try other pipelines.
"""

import itertools
import os
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, assert_close, noise
from support.pipelines import DIRECT, Dataset, apply, parts, slices
from support.random_functions import random_function

from tfspeed.pipeline.reader import Reader
from tfspeed.pipeline.settings import REWRITES

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:36").split(":")))
ROWS = 23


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


def pipeline(seed):
    dice = random.Random(seed)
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
        racy = step is keras_layer and {take, zip_with_another}.intersection(steps[position:] + last)
        step = seeded_draw if racy else step
        # Seeded draws start anew with each pass, so for them that shows only in a repetition.
        later = itertools.dropwhile(lambda other: other not in (take, zip_with_another), steps[position:])
        racy = step is seeded_draw and {twice, repeat, shuffle_and_repeat}.intersection(later)
        rows = arithmetic(rows, dice) if racy else step(rows, dice)
    batch = dice.choice([rows.batch, rows.batch, rows.batch, rows.padded_batch])
    rows = batch(dice.choice([3, 4, 5]), drop_remainder=dice.random() < 0.3)
    rows = last[0](rows, dice) if last else rows
    return work_on_batches(rows, dice) if seed % 5 == 1 else rows


def until_an_error(dataset):
    elements = []
    try:
        elements.extend(map(parts, dataset))
    except tf.errors.OpError as error:
        return elements, type(error)
    return elements, None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_gives_what_it_gave(seed):
    written = pipeline(seed)
    try:
        iter(pipeline(seed))
    except tf.errors.InvalidArgumentError:
        pytest.skip("TensorFlow cannot start the pipeline as written")
    fast = apply(" ".join(REWRITES), pipeline(seed), DIRECT if seed % 3 else Reader(), verify=False)
    story = f"{apply('', written, verify=False).shape}  became  {fast.shape}"
    assert (fast.element_spec, fast.cardinality()) == (written.element_spec, written.cardinality()), story
    for _ in range(2):
        (expected, error), (got, our_error) = until_an_error(written), until_an_error(fast)
        assert our_error == error, story
        # A bad example may be met sooner in a chunk, or later behind a shuffle.
        assert error or len(got) == len(expected), story
        for ours, theirs in zip(got, expected, strict=False):
            for part, reference in zip(ours, theirs, strict=True):
                try:
                    assert_close(part, reference, tolerance=1e-4)
                except AssertionError as difference:
                    raise AssertionError(story) from difference
        if error:
            break

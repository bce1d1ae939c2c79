"""Pipelines that start with an idiom: windows, a filter for each class, a generator, or pairs of files.

Their elements are those of `random_pipelines`, whose stages then follow.
"""

import functools
import random

import numpy as np
import tensorflow as tf

from support.fuzzing import random_pipelines as stages
from support.fuzzing.random_pipelines import ROWS, map_with
from support.oracle import as_written, noise
from support.pipelines import Dataset, slices

IMAGES = np.abs(noise(ROWS, 4, 4, 3))
_BEFORE = (
    stages.arithmetic,
    stages.bad_row,
    stages.shuffle,
    stages.keep_some,
    stages.repeat,
    stages.do_nothing,
)
_AFTER = (*_BEFORE, stages.skip_errors, stages.take, stages.mix, stages.shuffle_and_repeat)


def arrays():
    return slices(np.arange(ROWS), IMAGES)


def some_of(steps, rows, dice):
    for step in dice.choices(steps, k=dice.choice([0, 0, 1, 1, 2])):
        rows = step(rows, dice)
    return rows


def windows(dice):
    size, drops = dice.randint(2, 5), dice.random() < 0.7
    settings = size, dice.randint(1, 7), dice.randint(1, 2), drops
    stack = dice.choice(
        [
            lambda i, x: Dataset.zip(i, x).batch(size, drop_remainder=not drops),
            lambda i, x: Dataset.zip(i.skip(size - 1), x.take(size - 1).batch(size)),
            lambda i, x: Dataset.zip(i.batch(size), x.skip(1).batch(size - 1, drop_remainder=True)),
        ]
    )

    def of(rows):
        return rows.window(*settings).flat_map(as_written(stack))

    if dice.random() < 0.25:
        rows = (
            arrays().batch(dice.randint(6, 12)).interleave(as_written(lambda *series: of(slices(*series))), 2)
        )
    elif dice.random() < 0.3:
        rows = some_of(_BEFORE, arrays(), dice).window(*settings)
        rows = map_with(
            rows, dice, lambda *columns: tuple(c.batch(size).get_single_element() for c in columns)
        )
    else:
        rows = of(some_of(_BEFORE, arrays(), dice))
    return map_with(rows, dice, lambda i, x: (tf.reduce_sum(i), x[0] - tf.reduce_max(x, 0) / 2))


def slices_at_an_index(dice):
    table, size, step, offset = (
        tf.constant(IMAGES),
        dice.randint(1, 6),
        dice.randint(1, 2),
        dice.randint(-1, 1),
    )
    starts = Dataset.range(dice.randint(0, 2), ROWS - dice.randint(2, 7)).shuffle(9, dice.randrange(1, 99))
    return map_with(
        starts, dice, lambda i: (i, tf.reduce_max(table[i + offset : i + offset + size : step], 0))
    )


def classes(dice):
    count, whole, alike = dice.randint(2, 4), some_of(_BEFORE, arrays(), dice), dice.random()
    wanted = range(count - (count > 2 and dice.random() < 0.3))
    parts = [whole.filter(as_written(lambda i, _, c=c: i % count == c)) for c in wanted]
    parts = [some_of(_BEFORE, part, random.Random(alike) if alike < 0.7 else dice) for part in parts]
    if (way := dice.random()) < 0.5:
        return Dataset.sample_from_datasets(
            parts, None, dice.randrange(1, 99), dice.random() < 0.3, way < 0.2
        )
    if way < 0.75:
        return Dataset.choose_from_datasets(parts, Dataset.range(len(parts)).repeat(9), dice.random() < 0.5)
    return map_with(Dataset.zip(*parts), dice, lambda a, b, *_: (a[0] + b[0], a[1] - b[1]))


def generated(dice):
    rows = [(i, dice.choice([x, x.tolist(), x.astype("float64")])) for i, x in enumerate(IMAGES)]
    if dice.random() < 0.3:
        rows[dice.randrange(ROWS)] = dice.choice([(0, IMAGES), (tf.constant(7), IMAGES[0])])
    return Dataset.from_generator(lambda: rows, output_signature=arrays().element_spec)


@functools.cache
def pictures():
    names = [f"ram://fuzzing/{number}.png" for number in range(7)]
    for name, image in zip(names, IMAGES, strict=False):
        tf.io.write_file(name, tf.io.encode_png((image * 99).astype("uint8")))
    return names


def pairs_of_files(dice):
    def load(name):
        return tf.image.resize(tf.io.decode_png(tf.io.read_file(name), 3), [4, 4]) / 99

    def names(is_generated):
        if is_generated:
            return Dataset.from_generator(pictures, output_signature=tf.TensorSpec([], tf.string)).repeat(2)
        return slices(pictures()).shuffle(7, dice.randrange(1, 99)).repeat(2)

    seed = dice.randrange(1, 99)
    second = dice.choice(
        [
            lambda i, name: name,
            lambda i, name: tf.gather(pictures(), tf.random.stateless_uniform([], [i, 1], 0, 7, tf.int32)),
            lambda i, name: tf.gather(pictures(), tf.random.uniform([], 0, 7, tf.int32, seed)),
        ]
    )
    pairs = Dataset.zip(names(dice.random() < 0.4), names(False)).enumerate()
    return map_with(pairs, dice, lambda i, two: (i, load(two[0]) - load(second(i, two[1]))), in_turn=True)


def with_seeds(rows, dice):
    seeds = dice.choice([Dataset.counter, lambda: Dataset.random(3, True), lambda: Dataset.range(ROWS - 3)])()
    rows = rows.enumerate() if dice.random() < 0.4 else Dataset.zip(seeds, rows)
    return map_with(rows, dice, lambda n, row: (row[0], row[1] + tf.random.stateless_uniform([3], [n, 0])))


IDIOMS = (windows, classes, generated, slices_at_an_index, classes, pairs_of_files)


def pipeline(seed):
    dice = random.Random(seed)
    rows = some_of((*_AFTER, with_seeds, with_seeds), IDIOMS[seed % len(IDIOMS)](dice), dice)
    batches = rows.batch(dice.choice([3, 4, 5]), drop_remainder=dice.random() < 0.3)
    return stages.with_options(batches, dice) if dice.random() < 0.2 else batches

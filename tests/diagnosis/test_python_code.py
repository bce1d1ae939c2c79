"""Mistakes that show only in the script's source: in its loaders, and before and after its pipelines."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from diagnosis.mistakes import COUNT, MASKS, X, Y, fit, model, rows, watched
from support.pipelines import Dataset, slices

from tfspeed.diagnosis.findings import python_moves, script


def flips_the_image(image, mask):
    if np.random.rand() < 0.5:
        image = np.fliplr(image)
    return image.copy(), mask


def flips_both(image, mask):
    if random.random() < 0.5:
        return image, mask
    return image[:, ::-1], np.flip(mask, 1)


def turned(picture):
    return np.rot90(picture, np.random.randint(4))


def turns_each(image, mask):
    return turned(image), turned(mask)


def turns_each_by_one_seed(image, mask):
    results, seed = [], random.randrange(99)
    for picture in (image, mask):
        np.random.seed(seed)
        results.append(turned(picture))
    return results[0], results[1]


def mirror(picture):
    picture[:] = picture[:, ::-1].copy()


def flips_the_mask_in_place(image, mask):
    mask = mask.copy()
    if random.random() < 0.5:
        image = np.fliplr(image)
        mirror(mask)
    return image, mask


def flips_a_view_of_the_mask(image, mask):
    mask = mask.copy()
    view = mask[:]
    if random.random() < 0.5:
        image, view[:] = np.fliplr(image), np.fliplr(view).copy()
    return image, mask


def moves_nothing(image, mask):
    top, image = np.random.randint(4), image.copy()
    image[top : top + 2] = image[top : top + 2].mean()
    image = image[..., ::-1] if random.random() < 0.5 else image
    return image + np.roll(image, top, 0) / 9, mask


def dimmed(picture, flips=True, chance=0.5):
    if flips and random.random() < chance:
        picture = np.fliplr(picture)
    return picture * random.uniform(0.5, 1)


def flips_in_a_helper(image, mask):
    return dimmed(image), mask


def switches_flips_off(image, mask):
    return dimmed(dimmed(dimmed(image, flips=False), chance=0), image.ndim == 4), mask


OF_IMAGES, OF_MASKS = np.random.default_rng(1), np.random.default_rng(1)


def turns_by_twins(image, mask):
    return np.rot90(image, OF_IMAGES.integers(4)), np.rot90(mask, OF_MASKS.integers(4))


def flips_a_reshaped_mask(image, mask):
    mask = mask.copy()
    view = mask.reshape(6, 6, -1)
    if random.random() < 0.5:
        image, view[:] = np.fliplr(image), np.fliplr(view).copy()
    return image, mask


@pytest.mark.parametrize(
    "change",
    [
        flips_the_image,
        flips_both,
        turns_each,
        turns_each_by_one_seed,
        flips_the_mask_in_place,
        flips_a_view_of_the_mask,
        moves_nothing,
        flips_in_a_helper,
        switches_flips_off,
        turns_by_twins,
        flips_a_reshaped_mask,
    ],
)
def test_python_code_is_reported_exactly_if_it_parts_image_and_mask(change):
    np.random.seed(0), random.seed(0)
    grey = X[0, ..., :1].repeat(3, -1)
    pairs = [change(grey, grey) for _ in range(20)]
    do_part = any(np.corrcoef(x.ravel(), mask.ravel())[0, 1] < 0.5 for x, mask in pairs)
    results = python_moves.results_of(script.written(change)) or [python_moves.Made()] * 2
    assert any(not move.draws & results[1].draws for move in results[0].moves) == do_part


class Pairs(keras.utils.PyDataset):
    num_batches = 2

    def __getitem__(self, index):
        images, masks = np.empty((4, 6, 6, 3)), []
        for row in range(4):
            images[row], mask = flips_the_image(X[row], MASKS[row])
            masks.append(mask)
        return images, np.stack(masks)


def in_a_map():
    def change(x, mask):
        x = tf.numpy_function(lambda image: turned(image), [x], tf.float32)
        return tf.ensure_shape(x, (6, 6, 3)), mask

    return rows(MASKS).map(change).batch(4)


def from_a_generator():
    def pairs():
        for image, mask in zip(X, MASKS, strict=True):
            yield turns_each(image, mask)

    return Dataset.from_generator(pairs, output_signature=rows(MASKS).element_spec).batch(4)


@pytest.mark.parametrize("make", [Pairs, in_a_map, from_a_generator])
def test_each_way_of_calling_such_code_is_followed(make):
    [found] = watched(lambda: fit(make(), using=model(keras.layers.Identity())))
    assert (found.code, found.file) == ("unpaired-augmentation", __file__)


def drawn_before():
    factor = random.uniform(0.5, 1)
    return lambda x, y: (x * factor, y)


def turn(x, y, quarters):
    return tf.image.rot90(x, quarters), y


def drawn_as_a_bound():
    delta = random.uniform(0.1, 0.2)
    return lambda x, y: (tf.image.random_brightness(x, delta) + delta * tf.random.normal(x.shape), y)


def drawn_for_a_trial(trials):
    factor = random.uniform(0.5, 1)
    trials.append(factor)
    return lambda x, y: (x * factor, y)


def drawn_only_in_a_search(searches):
    factor = random.uniform(0.5, 1) if searches else 1 / 255
    return lambda x, y: (x * factor, y)


def of_a_made_up_picture():
    picture = np.random.rand(6, 6, 3)
    return lambda x, y: (tf.roll(picture, y, 0), y)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (drawn_before, ["frozen-draw"]),
        (lambda: functools.partial(turn, quarters=np.random.randint(4)), ["frozen-draw"]),
        (drawn_as_a_bound, []),
        (lambda: drawn_only_in_a_search(False), []),
        (of_a_made_up_picture, []),
        (lambda: drawn_for_a_trial([]), []),
    ],
)
def test_a_number_that_is_drawn_outside_its_map(make, expected):
    assert [each.code for each in watched(lambda: fit(rows().map(make()).batch(4)))] == expected


MOSTLY_ZEROS = np.arange(COUNT) // 300


class ByNumbers(keras.utils.PyDataset):
    num_batches = 1

    def __init__(self, order):
        super().__init__()
        self.order, self.y = order, Y

    def __getitem__(self, index):
        return X[self.order], self.y[self.order]


def guesses(data):
    predictor = keras.Sequential([keras.layers.GlobalMaxPooling2D()])
    predictor.compile(run_eagerly=True)
    return predictor.predict(data, verbose=0).argmax(1)


def scored(data):
    found = guesses(data)
    truth = np.eye(5)[Y].argmax(1)
    return np.mean(found == truth)


def scored_by_a_reading(data):
    return np.mean(guesses(data) == np.concatenate([y for _, y in data]))


def put_back_in_order(loader):
    return np.mean(guesses(loader) == Y[loader.order])


def counted(data):
    classes, found = [0, 1, 2], guesses(data)
    return [np.sum(found == each) for each in classes], len(found) == len(Y)


def summed_up(data):
    return np.bincount(np.concatenate([y for _, y in data])), guesses(data).mean()


class InOrder(keras.utils.PyDataset):
    num_batches = 1

    def __init__(self):
        super().__init__()
        self.y = MOSTLY_ZEROS

    def __getitem__(self, index):
        return X, self.y


def distance_score(some, others):
    return some.mean() - others.mean()


def share_right(found, truth):
    return np.mean(found == truth)


def in_a_fixed_order():
    return slices(X, Y).shuffle(COUNT, reshuffle_each_iteration=False).batch(COUNT)


@pytest.mark.parametrize(
    ("use", "make", "is_wrong"),
    [
        (scored, in_a_fixed_order, True),
        (lambda data: guesses(data) == Y[:64], lambda: slices(X[:64]).shuffle(64).batch(64), True),
        (scored_by_a_reading, in_a_fixed_order, False),
        (scored, lambda: ByNumbers(np.arange(COUNT)[::-1]), True),
        (scored, lambda: ByNumbers(np.arange(COUNT)), False),
        (put_back_in_order, lambda: ByNumbers(np.arange(COUNT)[::-1]), False),
        (summed_up, lambda: rows().batch(COUNT // 8), False),
        (counted, lambda: rows().batch(COUNT), False),
        (lambda data: guesses(data) == MOSTLY_ZEROS, InOrder, False),
        (lambda data: distance_score(guesses(data), Y), lambda: rows().batch(COUNT), False),
        (lambda data: share_right(guesses(data), Y), lambda: rows().batch(COUNT), True),
        (lambda data: guesses(data) - Y[0], lambda: rows().batch(COUNT), False),
    ],
)
def test_predictions_are_followed_to_what_they_are_compared_with(use, make, is_wrong):
    assert [each.code for each in watched(lambda: use(make()))] == ["shuffled-predictions"] * is_wrong

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import DIRECT, apply, assert_rewrites, assert_same_elements, slices

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.ops import Function
from tfspeed.compiler.rewriting.rowwise import of_one_example

# Every side is as long as a batch, so that mixing examples up keeps the shape.
CUBES = noise(11, 3, 3, 3)
WEIGHTS = noise(3, 3)
TEXTS = ["The cat!", "", "a dog, a cat and the bird and the bee", "...", "dog", "?", "bird cat"]
MOVED, LEFT = "slices | shuffle(11) | map | batch(3)", "slices | shuffle(11) | batch(3) | map"


def batches(rows=CUBES):
    return slices(rows).shuffle(11, seed=1).batch(3)


def shrink(images):
    return tf.image.resize(images, [2, 2])


def of_one(function, rows=CUBES) -> Function | None:
    traced = lift(batches(rows).map(function)).root.function
    return of_one_example(traced, [tf.TensorShape(np.shape(rows)[1:])], {2, 3})


ON_THEIR_OWN = {
    "resize": lambda x: shrink(x / 255.0),
    "luminance": lambda x: tf.split(tf.image.rgb_to_yuv(x), 3, axis=-1)[0],
    "standardized": lambda x: shrink(x - tf.reduce_mean(x, [1, 2, 3], keepdims=True)),
    "slices": lambda x: shrink(x[:, ::-1, 1:][..., :2]),
    "stacked": lambda x: tf.stack([shrink(x), -shrink(x)], axis=1),
    "flattened": lambda x: tf.reshape(shrink(x), [tf.shape(x)[0], -1]),
    "spectrogram": lambda x: tf.abs(tf.signal.stft(tf.reshape(x, [-1, 27]), 8, 6)),
    "one-hot": lambda x: tf.one_hot(tf.argmax(shrink(x), -1), 3),
}
TOGETHER = {
    "mean of the batch": lambda x: x - tf.reduce_mean(x, 0),
    "mean of all": lambda x: x - tf.reduce_mean(x, keepdims=True),
    "reversed": lambda x: x[::-1],
    "reversed by axis": lambda x: tf.reverse(x, [-4]),
    "rolled": lambda x: tf.roll(x, 1, 0),
    "running sum": lambda x: tf.cumsum(x),
    "first": lambda x: x + x[:1],
    "by its size": lambda x: x / tf.cast(tf.shape(x)[0], tf.float32),
    "by its place": lambda x: x + tf.reshape(tf.range(tf.shape(x)[0], dtype=tf.float32), [-1, 1, 1, 1]),
    "a row for each": lambda x: x * WEIGHTS[:, :, None, None],
    "transposed and back": lambda x: tf.reshape(tf.transpose(x, [1, 0, 2, 3]), [-1, 3, 3, 3]),
    "regrouped": lambda x: tf.reshape(tf.reduce_max(tf.reshape(x, [27, -1]), 0), [-1, 1]),
    "as one picture": lambda x: tf.image.adjust_contrast(x[..., 0], 2.0),
    "softmax over it": lambda x: tf.nn.softmax(x[:, 0, 0, 0]),
    "similarities": lambda x: tf.reduce_sum(tf.matmul(x[:, 0, 0], x[:, 0, 0], transpose_b=True), 1),
    "twice": lambda x: tf.reshape(tf.concat([x, x], 0), [-1, 54]),
    "tiled": lambda x: tf.reshape(tf.tile(x, [2, 1, 1, 1]), [-1, 54]),
    "cut by its size": lambda x: x[:, tf.shape(x)[0] - 1 : tf.shape(x)[0]],
    "when it is short": lambda x: tf.cond(tf.shape(x)[0] == 2, lambda: -x, lambda: x),
    "declared size": lambda x: tf.ensure_shape(x, [3, 3, 3, 3]),
    "random": lambda x: x + tf.random.uniform([]),
}


@pytest.mark.parametrize("name", ON_THEIR_OWN)
def test_work_on_each_example_moves_before_the_batch(name):
    assert_rewrites("unbatch-map", lambda: batches().map(ON_THEIR_OWN[name]), MOVED)


@pytest.mark.parametrize("name", TOGETHER)
def test_work_that_sees_the_batch_has_no_form_for_one_example(name):
    assert of_one(TOGETHER[name]) is None


def test_the_work_joins_the_maps_before_a_prefetch_so_that_one_cache_holds_both():
    def build():
        return slices(CUBES).shuffle(11, seed=1).map(tf.tanh).prefetch(2).batch(3).map(shrink)

    assert_rewrites("unbatch-map", build, "slices | shuffle(11) | map | map | prefetch | batch(3)")


PICKS = {
    "all": (lambda rows: rows, ""),
    "take": (lambda rows: rows.take(2), " | take(2)"),
    "skip": (lambda rows: rows.skip(2), " | skip(2)"),
    "shard": (lambda rows: rows.shard(2, 1), " | shard"),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("name", PICKS)
def test_work_on_some_of_the_batches_is_cached_whatever_their_order(name, shuffled):
    pick, shape = PICKS[name]

    def build():
        return pick(batches() if shuffled else slices(CUBES).batch(3)).map(ON_THEIR_OWN["spectrogram"])

    assert_rewrites("unbatch-map", build, f"slices{' | shuffle(11)' * shuffled} | map | batch(3){shape}")
    assert_same_elements(apply("unbatch-map cache batch-map", build()), build(), epochs=3)


@pytest.mark.parametrize("name", ["skip", "shard"])
@pytest.mark.parametrize(
    ("rows", "to_numbers"),
    [
        (np.arange(11 * 27).reshape(11, 3, 3, 3), lambda x: 99 // x),
        (np.arange(11 * 27).reshape(11, 3, 3, 3) - 1, lambda x: x**x),
        (np.where(np.arange(11 * 27).reshape(11, 3, 3, 3), "1", "n/a"), tf.strings.to_number),
    ],
    ids=["division", "power", "parsing"],
)
def test_work_that_would_fail_on_a_skipped_batch_stays_behind_the_skip(name, rows, to_numbers):
    pick, shape = PICKS[name]
    written = pick(slices(rows).batch(3)).map(lambda x: shrink(to_numbers(x)))
    result = apply("unbatch-map", written)
    assert (result.shape, result.codes) == (f"slices | batch(3){shape} | map", {"errors"})


def test_texts_are_vectorized_one_by_one_and_cached(tmp_path):
    paths = [str(tmp_path / f"{number}.txt") for number in range(len(TEXTS))]
    for path, text in zip(paths, TEXTS, strict=True):
        tf.io.write_file(path, text)
    vectorize = keras.layers.TextVectorization(vocabulary=["cat", "dog", "the"], output_sequence_length=4)

    def build():
        texts = slices(paths).shuffle(7, seed=1).map(tf.io.read_file).batch(3).prefetch(1)
        return texts.map(lambda text: vectorize(text[:, None]))

    assert_rewrites("unbatch-map", build, "slices | shuffle(7) | map | map | batch(3) | prefetch")
    assert_same_elements(apply("unbatch-map cache batch-map", build()), build(), epochs=3)


def test_texts_padded_to_the_longest_in_their_batch_stay():
    assert of_one(keras.layers.TextVectorization(vocabulary=["cat", "dog"]), TEXTS) is None


def test_words_that_see_other_texts_stay():
    def reversed_words(texts):
        words = tf.strings.split(texts)
        return words.with_flat_values(words.flat_values[::-1]).to_tensor(shape=[None, 4])

    assert of_one(reversed_words, TEXTS) is None


def test_only_the_maps_before_a_random_one_move():
    def build():
        return batches().map(shrink).map(lambda x: x + tf.random.uniform([], seed=1))

    assert_rewrites("unbatch-map", build, f"{MOVED} | map")


@pytest.mark.parametrize("channels", [1, 2])
def test_an_open_size_that_is_squeezed_is_checked(channels):
    def build():
        sounds = slices(np.full(11, channels)).shuffle(11, seed=1).map(lambda n: tf.ones([32, n])).batch(3)
        return sounds.map(lambda x: tf.squeeze(x, -1)).map(lambda x: tf.abs(tf.signal.rfft(x)))

    moved = apply("unbatch-map", build(), verify=False)
    assert moved.shape == "slices | shuffle(11) | map | map | map | batch(3)"
    if channels == 1:
        assert_same_elements(moved, build())
    else:
        for dataset in (moved, build()):
            with pytest.raises(tf.errors.InvalidArgumentError):
                list(dataset)


@pytest.mark.parametrize(
    ("build", "access"),
    [
        (lambda: batches().map(shrink), AccessPattern(direct=True, epochs=1)),
        (lambda: batches().map(shrink), AccessPattern(direct=True, epochs=10, cache=False)),
        (lambda: batches().map(lambda x: tf.image.resize(x, [9, 9])), DIRECT),
        (lambda: batches().map(lambda x: x / 255), DIRECT),
    ],
    ids=["read once", "no cache", "enlarges", "cheap"],
)
def test_nothing_moves_where_no_cache_would_gain(build, access):
    assert apply("unbatch-map", build(), access).shape == LEFT


def test_a_batch_that_may_be_dropped_for_an_error_stays_whole():
    result = apply("unbatch-map", batches().map(shrink).ignore_errors())
    assert (result.shape, result.codes) == (f"{LEFT} | ignore_errors", {"ignore-errors"})


def test_a_function_that_asks_for_a_shape_needs_to_know_the_last_batch():
    unknown = slices(CUBES).filter(lambda _: True).shuffle(11, seed=1).batch(3)
    assert apply("unbatch-map", unknown.map(ON_THEIR_OWN["flattened"])).shape.endswith("batch(3) | map")
    assert apply("unbatch-map", unknown.map(shrink)).shape.endswith("map | batch(3)")

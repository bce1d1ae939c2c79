"""A rewrite neither loses an error nor adds one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, assert_same_elements, slices

TEXTS = ["a b", "", "b", "a a b", "!", "b a"]


def size_of_number(text):
    return tf.raw_ops.Size(input=tf.strings.to_number(text))


def size_known_late(text):
    size = tf.size(numbers := tf.io.decode_raw(text, tf.int16))
    numbers.set_shape([1])
    return size


def size_of_row(text):
    return tf.shape(tf.strings.to_number(tf.strings.split(text)))[0]


@pytest.mark.parametrize("measure", [size_of_number, size_known_late, size_of_row])
def test_a_value_that_is_only_measured_still_fails(measure):
    written = slices(["12", "x"]).map(lambda text: measure(text) + tf.strings.length(text)).batch(2)
    fast = apply("batch-map", written, verify=False)
    assert fast.shape == "slices | batch(2) | map"
    for version in (written, fast):
        with pytest.raises(tf.errors.InvalidArgumentError):
            list(version)


@pytest.mark.parametrize(
    "finish",
    [
        lambda rows: rows.filter(lambda row: tf.reduce_sum(row) > 0).batch(2),
        lambda rows: rows.padded_batch(2),
        lambda rows: rows.shuffle(3, seed=1).map(lambda row: tf.reduce_sum(row) + 1).batch(2),
        lambda rows: rows.cache().map(lambda row: tf.reduce_sum(row) + 1).batch(2),
    ],
    ids=["filter", "padded", "shuffle", "cache"],
)
def test_a_text_without_words_is_not_stacked_where_the_user_did_not_stack_it(finish):
    def build():
        layer = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=4)
        return finish(slices(TEXTS).map(layer))

    assert_same_elements(apply("chunk-map batch-map", build(), verify=False), build())


def test_a_part_without_values_is_never_unbatched():
    written = slices(np.arange(9), np.zeros((9, 0))).filter(lambda i, _: i > 3).shuffle(2).batch(2)
    assert apply("chunk-map", written, verify=False).codes == {"empty-part"}


def test_a_dropped_remainder_need_not_make_a_batch():
    def build():
        rows = slices(["1 2", "3 4", "5 6", "7 8", "9"])
        numbers = rows.map(lambda line: tf.strings.to_number(tf.strings.split(line)))
        return numbers.prefetch(1).batch(3, drop_remainder=True)

    assert_same_elements(apply("batch-map", build(), verify=False), build())


@pytest.mark.parametrize(("rounds", "shape"), [(20, "range | map | batch(2)"), (50, "map | batch(2)")])
def test_a_huge_map_is_left_as_it_is(rounds, shape, monkeypatch):
    monkeypatch.setattr("tfspeed.compiler.frontend.lift._MOST_OWN_OPS", 30)
    monkeypatch.setattr("tfspeed.compiler.frontend.lift._MOST_NODES", 90)

    @tf.autograph.experimental.do_not_convert
    def huge(x):
        for _ in range(rounds):
            x = tf.raw_ops.Neg(x=tf.raw_ops.Invert(x=x))
        return x

    fast = apply("chunk-map batch-map fuse", Dataset.range(4).map(huge).batch(2), verify=False)
    assert (fast.shape, fast.codes) == (shape, {"too-large"})


@pytest.mark.parametrize("seeded", [False, True])
def test_a_failed_batch_takes_the_same_examples_with_it(seeded):
    def build():
        rows = slices(["0", "1", "2", "n/a", *map(str, range(4, 12))]).map(tf.strings.to_number).cache()
        if seeded:
            rows = rows.map(lambda x: x + tf.random.uniform([], seed=1))
            rows = rows.map(lambda x: x + tf.random.uniform([], seed=2))
        return rows.map(lambda x: x * 2).batch(3).ignore_errors()

    fast = apply("batch-map merge-maps", build(), verify=False)
    assert "ignore-errors" in fast.codes
    assert_same_elements(fast, build())


def test_a_skipped_example_still_moves_the_seed_of_a_layer_before_it():
    def build():
        layer = keras.layers.RandomContrast(0.3, seed=1)
        rows = slices(np.ones((5, 2, 2, 3), "float32").cumsum(1), ["1", "n/a", "3", "4", "5"])
        rows = rows.map(lambda x, text: (layer(x), text)).map(lambda x, text: x * tf.strings.to_number(text))
        return rows.ignore_errors()

    fast = apply("merge-maps fuse", build(), verify=False)
    assert (fast.shape.count("map"), fast.codes) == (2, {"ignore-errors"})
    assert_same_elements(fast, build())


@pytest.mark.parametrize("name", ["fuse", "move-crop"])
def test_a_draw_and_an_op_that_can_fail_keep_their_order_where_errors_are_skipped(name):
    def body(x, text):
        scaled = (x * 2 + tf.random.uniform([], seed=1)) * tf.strings.to_number(text)
        return (scaled + 1)[:8, :8]

    rows = slices(np.ones((3, 128, 128), "float32"), ["1", "2", "3"]).map(body)
    assert not apply(name, rows).codes
    assert apply(name, rows.ignore_errors()).codes == {"ignore-errors"}


@pytest.mark.parametrize("name", ["batch-map", "chunk-map"])
def test_a_pass_that_has_lost_a_batch_still_ends(name):
    rows = slices(["n/a" if i == 50 else str(i) for i in range(70)]).map(tf.strings.to_number)
    written = (rows.skip(1) if name == "chunk-map" else rows).batch(8, drop_remainder=True)
    fast = apply(name, written, verify=False)
    assert "batch(8) | map" in fast.shape
    assert fast.cardinality() == written.cardinality()
    batches, errors = iter(fast), 0
    while errors < 5:
        try:
            next(batches)
        except StopIteration:
            break
        except tf.errors.OpError:
            errors += 1
    assert errors == 1


@pytest.mark.parametrize(
    "rest",
    [
        lambda images: images.filter(
            lambda x: tf.size(tf.reshape(x, [-1]), tf.int64) + tf.reduce_min(x) < 99
        ),
        lambda images: images.map(lambda x: tf.reduce_max(x) * 2 + 1),
        lambda images: images.shuffle(3, 1).map(lambda x: tf.reduce_max(x) * 2 + 1),
    ],
    ids=["filter", "map", "shuffle"],
)
def test_a_false_set_shape_raises_no_error_that_it_did_not(rest):
    def decode(text):
        numbers = tf.io.parse_tensor(text, tf.int64)
        numbers.set_shape([3])
        return numbers + 1

    def build():
        rows = [np.arange(3)] * 9 + [np.arange(200, 205)]
        return rest(slices([tf.io.serialize_tensor(row) for row in rows]).map(decode)).batch(4)

    assert_same_elements(apply("cache chunk-map batch-map", build(), verify=False), build())


def declared_pictures(sides, by_python):
    def decode(file):
        image = tf.numpy_function(read, [file], tf.uint8) if by_python else tf.io.decode_png(file)
        image.set_shape([8, 8, 1])
        return image

    def read(file):
        return tf.io.decode_png(file).numpy()

    pictures = (
        np.arange(side * side, dtype="uint8").reshape(side, side, 1) + i for i, side in enumerate(sides)
    )
    return slices([tf.io.encode_png(picture).numpy() for picture in pictures]).map(decode)


@pytest.mark.parametrize(
    ("crop", "by_python", "is_shuffled"),
    [
        (lambda x: x[:8, :8], False, False),
        (lambda x: tf.image.stateless_random_crop(x, [6, 6, 1], [1, 2]), False, True),
        (lambda x: tf.gather(tf.gather(x, [0, 1]), [2, 3], axis=1), False, False),
        (lambda x: tf.image.resize_with_crop_or_pad(x, 6, 6), True, True),
        (lambda x: tf.image.resize(x, [6, 6]), True, False),
    ],
)
def test_a_crop_takes_pictures_that_are_larger_than_set_shape_says(crop, by_python, is_shuffled):
    def build():
        pictures = declared_pictures([8, 8, 9, 8, 9, 9], by_python)
        return (pictures.shuffle(3, 1) if is_shuffled else pictures).map(lambda x: crop(x) * 2).batch(2)

    assert_same_elements(apply("cache chunk-map batch-map", build(), verify=False), build())


def test_a_flip_leaves_it_to_the_batch_to_check_a_declared_shape():
    flipped = declared_pictures([8] * 4, by_python=False).shuffle(3, 1).map(lambda x: x[:, ::-1] * 2).batch(2)
    assert apply("cache batch-map", flipped).shape.endswith("batch(2) | parallel_map(cache)")


def test_the_pictures_of_tfds_have_the_shape_that_their_dataset_states():
    feature = pytest.importorskip("tensorflow_datasets").features.Image(shape=(8, 8, 1))

    def build():
        files = slices([feature.encode_example(np.full((8, 8, 1), n, "uint8")) for n in range(4)])
        return (
            files.map(lambda file: feature.decode_example(file))
            .shuffle(3, 1)
            .map(lambda x: x[:6, :6])
            .batch(2)
        )

    fast = apply("cache batch-map", build())
    assert fast.shape.endswith("batch(2) | parallel_map(cache)")
    assert_same_elements(fast, build())

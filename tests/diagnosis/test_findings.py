"""Each rule on pipelines that have its fault, and on their nearest neighbours that do not."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support.pipelines import Dataset, epoch, slices

from tfspeed.autotune.probe import Prober
from tfspeed.diagnosis.findings.rules import Examiner

AUTO = tf.data.AUTOTUNE
IMAGES = np.zeros((24, 6, 6, 3), "float32")
flip = tf.image.random_flip_left_right


def found(x, model=None, epochs=3, **arguments):
    return Examiner().training(model, {"x": x, "epochs": epochs, **arguments}, None)


def codes(*given, **arguments):
    return {finding.code for finding in found(*given, **arguments)}


def images():
    return slices(IMAGES, np.arange(24) % 3)


def on_image(function, dataset=None, **options):
    return (images() if dataset is None else dataset).map(lambda x, y: (function(x), y), **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for number in range(12):
        (root / f"class{number % 2}").mkdir(exist_ok=True)
        Image.new("RGB", (40, 30)).save(root / f"class{number % 2}" / f"{number}.png")
    return root


def loader(folder, **options):
    options = {"image_size": (30, 40), "batch_size": 4, "verbose": False} | options
    return keras.utils.image_dataset_from_directory(folder, **options)


def twice(layer, other):
    return slices(IMAGES, IMAGES).shuffle(24).map(lambda x, mask: (layer(x), other(mask)), AUTO)


def chained_on_both():
    chain = keras.Sequential([Flip(seed=4), Flip(seed=4)])
    joined = slices(IMAGES, IMAGES).batch(4)
    return joined.map(lambda x, mask: tuple(tf.split(chain(tf.concat([x, mask], -1)), 2, -1)), AUTO)


def with_generator():
    numbers = tf.random.Generator.from_seed(1)
    return on_image(lambda x: x + numbers.normal([])).cache()


def with_fresh_seeds():
    seeds = Dataset.random(1, rerandomize_each_iteration=True).batch(2)
    return Dataset.zip(slices(IMAGES), seeds).map(tf.image.stateless_random_flip_up_down).cache()


def mixup():
    def mix(one, other):
        ratio = tf.random.uniform([])
        return one[0] * ratio + other[0] * (1 - ratio), one[1]

    return Dataset.zip(images().shuffle(24).batch(4), images().shuffle(24).batch(4)).map(mix)


def under_a_global_seed():
    tf.random.set_seed(0)
    return on_image(
        lambda x: tf.image.random_brightness(flip(x), 0.1), images().shuffle(24), num_parallel_calls=AUTO
    )


def own_seed_under_a_global_one():
    tf.random.set_seed(0)
    return twice(lambda x: flip(x, seed=1), lambda x: flip(x, seed=1))


Flip = keras.layers.RandomFlip
CASES = {
    "frozen-augmentation": [
        lambda: on_image(flip).cache().shuffle(24).batch(4),
        lambda: on_image(Flip(), images().batch(4)).prefetch(1).cache(),
        lambda: on_image(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: flip(x), lambda: x)).cache(),
        with_generator,
        with_fresh_seeds,
    ],
    "frozen-shuffle": [
        lambda: images().shuffle(24).cache().batch(4),
        lambda: images().shuffle(24).batch(4).cache().shuffle(6),
    ],
    "shared-draw": [
        lambda: on_image(lambda x: tf.image.random_brightness(x, 0.1), images().batch(5)),
        lambda: on_image(
            lambda x: tf.cond(tf.random.uniform([]) > 0.5, lambda: -x, lambda: x), images().batch(5)
        ),
        lambda: on_image(lambda x: tf.image.random_crop(x, [5, 4, 4, 3]), images().batch(5, True)),
    ],
    "racing-seeds": [
        lambda: twice(Flip(seed=4), Flip(seed=4)),
        own_seed_under_a_global_one,
    ],
    "float64-data": [lambda: slices(IMAGES.astype("float64"), np.arange(24)), lambda: IMAGES / np.float64(2)],
    None: [
        lambda: on_image(flip, images().cache().shuffle(24)).batch(4),
        lambda: images().shuffle(24).cache().shuffle(24).batch(4),
        lambda: images().shuffle(24).batch(4).cache().unbatch().shuffle(24).batch(4),
        lambda: images().shuffle(24, reshuffle_each_iteration=False).cache(),
        lambda: images().batch(4).cache().shuffle(6),
        lambda: Dataset.range(9).map(lambda i: (tf.random.normal([3]), i)).cache(),
        lambda: on_image(functools.partial(Flip(), training=False)).cache(),
        lambda: on_image(flip, images().batch(5)),
        lambda: on_image(lambda x: x + tf.random.normal(tf.shape(x)), images().batch(5)),
        lambda: on_image(lambda x: x + tf.random.normal(x.shape), images().batch(5, True)),
        lambda: on_image(lambda x: tf.map_fn(lambda one: one + tf.random.normal([]), x), images().batch(5)),
        lambda: on_image(keras.layers.RandomBrightness(0.1), images().batch(5), num_parallel_calls=AUTO),
        lambda: on_image(
            lambda x: tf.image.resize(x, tf.random.uniform([2], 6, 9, "int32")), images().batch(5)
        ),
        lambda: (
            Dataset.range(40).batch(5).map(lambda text: text + tf.random.uniform([], 0, 3, "int64")).batch(2)
        ),
        lambda: on_image(lambda x: flip(x, seed=3), images().shuffle(24), num_parallel_calls=2),
        lambda: on_image(
            keras.Sequential([Flip(seed=4), Flip(seed=4)]), images().batch(4), num_parallel_calls=2
        ),
        lambda: slices(IMAGES, np.zeros(24, "float64")),
        lambda: slices(IMAGES).map(lambda x: (tf.image.resize(x, [2, 2]), x)).batch(4),
        mixup,
        chained_on_both,
        lambda: on_image(lambda x: x + tf.random.uniform([]) * x[::-1], images().batch(5)),
        lambda: on_image(keras.layers.RandomCrop(4, 4), num_parallel_calls=AUTO),
        under_a_global_seed,
    ],
}


@pytest.mark.parametrize(
    ("code", "make"), [(code, make) for code, makers in CASES.items() for make in makers]
)
def test_a_pipeline_gets_its_own_finding_and_no_other(code, make):
    assert codes(make()) == {code} - {None}


def test_a_finding_names_the_op_and_its_line():
    def augment(x, y):
        return tf.image.random_brightness(x, 0.1), y

    [finding] = found(images().map(augment).cache())
    assert f"random_brightness (line {augment.__code__.co_firstlineno + 1})" in finding.cause
    assert (finding.file, finding.kind) == (__file__, "wrong")


def test_what_is_read_once_or_only_validated_on_is_not_frozen():
    frozen = on_image(flip, images().shuffle(24)).cache().batch(4)
    assert codes(frozen) == {"frozen-augmentation", "frozen-shuffle"}
    assert codes(frozen, epochs=1) == set()
    assert codes(frozen.repeat(), epochs=1) == codes(frozen)
    assert codes(images().batch(4), validation_data=frozen) == set()


def test_the_shuffle_inside_a_keras_loader_counts(folder):
    [finding] = found(loader(folder).cache().prefetch(AUTO))
    assert finding.code == "frozen-shuffle"
    assert "Keras's loader" in finding.cause
    assert codes(loader(folder, batch_size=None).cache().shuffle(12).batch(4)) == set()
    assert codes(loader(folder), validation_data=loader(folder).cache()) == set()


def test_a_split_of_a_reshuffling_dataset_leaks(folder):
    shuffled = images().shuffle(24)
    assert codes(shuffled.take(20).batch(4), validation_data=shuffled.skip(21).batch(4)) == {"leaking-split"}
    assert codes(shuffled.shard(2, 0), validation_data=shuffled.shard(2, 1)) == {"leaking-split"}
    batches = loader(folder)
    not_read_yet = batches.take(1)
    assert codes(batches.skip(1)) == {"leaking-split"}
    assert len(not_read_yet) == 1


@pytest.mark.parametrize("anew", [True, False])
def test_a_global_shuffle_counts_as_any_other(anew):
    from tensorflow.python.data.experimental.ops.global_shuffle_op import _global_shuffle

    shuffled = _global_shuffle(images(), seed=1, reshuffle_each_iteration=anew)
    assert ("frozen-shuffle" in codes(shuffled.cache().batch(4))) == anew
    assert ("leaking-split" in codes(shuffled.take(20), validation_data=shuffled.skip(20))) == anew


def test_a_fixed_split_or_a_peek_does_not_leak():
    fixed = images().shuffle(24, reshuffle_each_iteration=False)
    assert codes(fixed.take(20).shuffle(20), validation_data=fixed.skip(20)) == set()
    shuffled = images().shuffle(24)
    peek = shuffled.take(1)
    assert codes(shuffled.skip(4)) == codes(shuffled, validation_data=peek) == set()
    examiner = Examiner()
    assert examiner.dataset(peek, None, trains=False) + examiner.dataset(shuffled.skip(4), None, True) == []


def labelled(labels):
    return slices(np.zeros((len(labels), 2), "float32"), labels)


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_a_small_buffer_matters_only_for_sorted_labels(classes):
    labels = np.arange(20_000) * classes // 20_000
    assert codes(labelled(labels).shuffle(50).batch(100)) == {"small-shuffle"}
    assert codes(labelled(labels).shuffle(20_000).batch(100)) == set()
    assert codes(labelled(np.random.default_rng(0).permutation(labels)).shuffle(50).batch(100)) == set()


def test_rare_labels_are_not_taken_for_sorted_ones():
    for seed in range(5):
        assert codes(labelled(np.random.default_rng(seed).random(5000) < 0.04).shuffle(50).batch(8)) == set()


def test_sorted_labels_are_seen_in_records_and_looking_changes_nothing(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{row},{row // 500}\n" for row in range(2000)))

    def make():
        rows = tf.data.TextLineDataset(str(tmp_path / "rows.csv")).skip(1).shuffle(32, seed=1)
        return rows.map(lambda row: tuple(tf.io.decode_csv(row, [0.0, 0]))).batch(16, drop_remainder=True)

    examined = make()
    assert codes(examined) == {"small-shuffle"}
    np.testing.assert_equal(epoch(examined), epoch(make()))


def sentences(labels):
    return slices(np.arange(len(labels)) % 7 + 1, labels).map(lambda length, y: (tf.range(length), y))


def test_sorted_labels_are_seen_among_examples_of_several_shapes():
    joined = sentences(np.zeros(300, int)).concatenate(sentences(np.ones(300, int)))
    assert codes(joined.shuffle(20).padded_batch(8)) == {"small-shuffle"}


def test_buckets_are_not_read_as_if_they_were_examples(monkeypatch):
    read = []
    monkeypatch.setattr(Prober, "for_timing", lambda *given: read.append(given))
    shuffled = sentences(np.arange(600) // 300).shuffle(20)
    assert codes(shuffled.bucket_by_sequence_length(lambda x, _: tf.size(x), [4], [8, 8])) == set()
    assert not read


def test_small_files_and_large_images(folder):
    paths = [str(path) for path in folder.rglob("*.png")]

    def load(count, side):
        return slices(paths * count).map(
            lambda p: tf.image.resize(tf.io.decode_png(tf.io.read_file(p)), [side] * 2)
        )

    assert codes(load(100, 30)) == {"small-files"}
    assert codes(load(1, 8)) == codes(loader(folder, image_size=(8, 8))) == {"oversized-images"}
    assert codes(load(100, 8).cache()) == codes(load(1, 30)) == set()


class Unscaled(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))  # no scale_loss here
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)


def scaled(model, loss):
    return model.optimizer.scale_loss(loss)


class Scaled(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = scaled(self, self.compute_loss(y=data[1], y_pred=self(data[0])))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)


class Delegating(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            tape.watch(data[0])
            output = self(data[0])
        return super().train_step((data[0] + tape.gradient(output, data[0]), data[1]))


@pytest.mark.parametrize(
    ("kind", "policy", "width", "options", "expected"),
    [
        (Unscaled, "mixed_float16", 16, {}, {"unscaled-float16"}),
        (Unscaled, "mixed_bfloat16", 16, {}, set()),
        (Scaled, "mixed_float16", 16, {}, set()),
        (Delegating, "mixed_float16", 16, {}, set()),
        (keras.Model, "mixed_float16", 20, {}, {"off-multiple"}),
        (keras.Model, "float32", 20, {}, set()),
        (keras.Model, "float32", 16, {"run_eagerly": True}, {"eager-step"}),
    ],
)
def test_a_model_gets_its_own_finding_and_no_other(kind, policy, width, options, expected):
    rows = keras.Input([3])
    model = kind(rows, keras.layers.Dense(10, dtype=policy)(keras.layers.Dense(width, dtype=policy)(rows)))
    model.compile("sgd", "mse", **options)
    assert codes(np.zeros((4, 3), "float32"), model) == expected


def test_a_gpu_that_the_model_leaves_alone(monkeypatch):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: ["GPU:0", "GPU:1"])
    assert codes(IMAGES, model) == {"idle-gpu"}

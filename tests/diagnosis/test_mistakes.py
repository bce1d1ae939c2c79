"""Silent mistakes in the ways that people spell them, each beside the form that its cure gives."""

import gc
import os
import random
import weakref
from random import uniform

import keras
import numpy as np
import pytest
import tensorflow as tf
from diagnosis.mistakes import COUNT, MASKS, SORTED, X, Y, fit, flip, model, rows, watched
from PIL import Image
from support.pipelines import Dataset, epoch, slices

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.frontend.lift import outline
from tfspeed.diagnosis.findings.rules import Examiner
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal

BOXES, Flip = X[:, 0, :4].transpose(0, 2, 1), keras.layers.RandomFlip


def on_image(function, dataset=None, **options):
    return (rows() if dataset is None else dataset).map(lambda x, y: (function(x), y), **options)


def twice(one, other, targets=MASKS):
    return rows(targets).map(lambda x, y: (one(x), other(y)))


def from_one_order(order):
    return Dataset.zip(order.map(lambda i: tf.gather(X, i)), order.map(lambda i: tf.gather(Y, i)))


def flipped_together(x, mask):
    return tf.cond(tf.random.uniform([]) < 0.5, lambda: (x[:, ::-1], mask[:, ::-1]), lambda: (x, mask))


def cropped_together(x, mask):
    both = tf.image.random_crop(tf.concat([x, tf.cast(mask, tf.float32)], -1), [4, 4, 4])
    both = flip(both)
    return both[..., :3], both[..., 3:]


def cut_and_put_back(x):
    top = tf.random.uniform([], 0, 3, tf.int32)
    return x - tf.image.pad_to_bounding_box(tf.image.crop_to_bounding_box(x, top, 0, 2, 2), top, 0, 6, 6)


def one_layer_twice():
    layer = Flip(seed=1)
    return twice(layer, layer)


def with_seeds(seeds, function):
    return Dataset.zip(slices(X, Y), seeds.batch(2)).map(lambda row, seed: (function(row[0], seed), row[1]))


def under_a_global_seed(dataset, **options):
    tf.random.set_seed(1)
    return on_image(flip, dataset, **options).shuffle(COUNT)


def overwritten(image):
    changed = flip(image)
    changed = tf.image.random_brightness(image, 0.1)
    return changed


def seeded_by_python(image):
    return flip(image, seed=random.randint(0, 99))


def dropping(method, *arguments):
    dataset = rows()
    if method == "map":
        dataset.map(*arguments)
    elif method == "take":
        dataset.take(*arguments)
    else:
        dataset.prefetch(1).filter(*arguments)
    return dataset


def with_a_look_first():
    dataset = slices(X, Y)
    dataset.shuffle(COUNT)
    return dataset.shuffle(COUNT)


def keep(value):
    return value


def bigger(method):
    return lambda x: tf.image.resize(x, (9, 9), method)


class Jitter(keras.layers.Layer):
    def call(self, x):
        return x * self.factor()

    def factor(self):
        return np.random.uniform(0.5, 1)


class JitterInPython(Jitter):
    def call(self, x):
        return x * tf.numpy_function(self.factor, [], tf.float32)


def fixed_order(image):
    numbers = np.random.RandomState(0)
    return tf.gather(image, numbers.permutation(6))


def dropping_a_chain():
    dataset = rows()
    dataset.map(lambda x, y: (x / 2, y)).batch(COUNT // 4).prefetch(1)
    return dataset


def dropping_a_helpers_result():
    dataset = rows()
    on_image(flip, dataset)
    return dataset


def loaded_by_python():
    def load(row):
        x, mask = tf.numpy_function(lambda i: (X[i], MASKS[i]), [row], (tf.float32, tf.uint8))
        return flip(tf.ensure_shape(x, X.shape[1:])), tf.ensure_shape(mask, MASKS.shape[1:])

    return Dataset.range(COUNT).shuffle(COUNT).map(load)


def by_two_seeds(second):
    def change(x, mask):
        seeds = tf.random.split(tf.random.uniform([2], maxval=99, dtype=tf.int32))
        flipped = tf.image.stateless_random_flip_left_right
        return flipped(x, seeds[0]), flipped(mask, seeds[second])

    return rows(MASKS).map(change)


def flipped_in_a_branch(axis):
    def change(x, mask):
        if tf.random.uniform([]) < 0.5:
            x = tf.reverse(x, [1])
            if axis is not None:
                mask = tf.reverse(mask, [axis])
        return x, mask

    return rows(MASKS).map(change)


def left_out_by_a_flag(dataset, is_on=False):
    def change(image, label):
        flipped = tf.image.random_flip_up_down(image)
        return (flipped if is_on else image), label

    augmented = dataset.map(lambda x, y: (tf.image.random_contrast(x, 0.5, 1), y))
    return (augmented if is_on else dataset).map(change)


def flipped_in_vain(image, label):
    if tf.random.uniform([]) < 0.5:
        tf.image.flip_left_right(image)
    return image, label


def shuffled_once(seed):
    return slices(X, Y).shuffle(COUNT, seed=seed, reshuffle_each_iteration=False)


def split_twice(seed):
    return {
        "x": shuffled_once(1).take(300).batch(16),
        "validation_data": shuffled_once(seed).skip(300).batch(16),
    }


def read_only_later():
    dataset, kept = rows(), []
    halved = dataset.map(lambda x, y: (x / 2, y))
    kept.append(lambda: halved)
    return dataset


class JitterByChoice(Jitter):
    in_python = False

    def call(self, x):
        return x * (self.factor() if self.in_python else tf.random.uniform([]))


CORNERS = np.sort(X[:, 0, :4, 0])
NUMBERS = np.random.default_rng()
PIPELINES = {
    "misaligned-zip": [
        lambda: from_one_order(Dataset.range(COUNT).shuffle(COUNT)),
        lambda: from_one_order(Dataset.range(COUNT).shuffle(COUNT, seed=1)),
        lambda: Dataset.zip(slices(X).shuffle(COUNT, seed=1), slices(Y).shuffle(COUNT, seed=2)),
        lambda: on_image(flip, Dataset.zip(slices(X).shuffle(COUNT, seed=1), slices(Y).shuffle(200, seed=1))),
        lambda: Dataset.zip(slices(X).shuffle(COUNT).repeat(), slices(Y).shuffle(COUNT).repeat()),
        lambda: Dataset.zip(slices(X).ignore_errors(), slices(Y)),
        lambda: Dataset.zip(slices(BOXES).shuffle(COUNT), slices(X, Y)).map(lambda a, b: ((a, b[0]), b[1])),
        lambda: Dataset.zip(slices(X), slices(Y).filter(lambda y: y > 0)),
    ],
    "unpaired-augmentation": [
        lambda: by_two_seeds(1),
        lambda: flipped_in_a_branch(None),
        lambda: flipped_in_a_branch(0),
        lambda: twice(flip, keep),
        lambda: twice(flip, keep, BOXES),
        lambda: twice(
            lambda x: tf.image.random_crop(x, [4, 4, 3]), lambda y: tf.image.random_crop(y, [4, 4, 1])
        ),
        lambda: twice(keras.layers.RandomRotation(0.1), keep),
        lambda: twice(Flip(seed=1), Flip(seed=2)),
        lambda: twice(lambda x: tf.image.rot90(x, tf.random.uniform([], 0, 4, tf.int32)), keep),
        lambda: rows(MASKS).batch(4).map(lambda x, y: (flip(x), flip(y))).unbatch(),
        lambda: twice(Flip("horizontal", seed=1), Flip("vertical", seed=1)),
        one_layer_twice,
        loaded_by_python,
    ],
    "interpolated-labels": [
        lambda: twice(bigger("bilinear"), lambda y: tf.cast(bigger("bicubic")(y), tf.int32) - 1),
        lambda: twice(bigger("area"), lambda y: tf.one_hot(tf.cast(bigger("area")(y)[..., 0], tf.int32), 3)),
        lambda: twice(bigger("area"), lambda y: tf.where(bigger("area")(y) > 9, 0.0, bigger("area")(y))),
    ],
    "frozen-draw": [
        lambda: on_image(lambda x: x * uniform(0.5, 1)),
        lambda: on_image(lambda x: x + np.random.normal(size=3).astype("float32")),
        lambda: on_image(lambda x: -x if NUMBERS.random() < 0.5 else x),
        lambda: on_image(keras.Sequential([Jitter()])),
        # AutoGraph cannot tell two such lambdas on one line apart, and converts neither.
        lambda: rows().map(lambda x, y: (x * random.random(), y)).map(lambda x, y: (x, y)),
    ],
    "repeated-draws": [
        lambda: on_image(lambda x: flip(x, seed=3), slices(X, Y).cache()),
        lambda: on_image(lambda x: flip(x, seed=3), slices(X, Y), num_parallel_calls=2),
        lambda: with_seeds(Dataset.random(1), tf.image.stateless_random_flip_up_down),
    ],
    "unused-result": [
        lambda: dropping("map", lambda x, y: (flip(x), y)),
        lambda: dropping("filter", lambda x, y: y > 0),
        lambda: dropping("take", 300),
        lambda: on_image(overwritten),
        lambda: left_out_by_a_flag(rows()),
        lambda: rows().map(flipped_in_vain),
        dropping_a_chain,
        dropping_a_helpers_result,
    ],
    "unmixed-batches": [
        lambda: on_image(flip, slices(X, np.eye(5)[SORTED])),
        lambda: rows(Y * 0).concatenate(rows(Y * 0 + 1)),
    ],
    None: [
        lambda: from_one_order(Dataset.range(COUNT)).shuffle(COUNT),
        lambda: from_one_order(Dataset.range(COUNT).shuffle(COUNT, reshuffle_each_iteration=False)),
        lambda: Dataset.zip(slices(X).shuffle(COUNT, seed=1), slices(Y).shuffle(999, seed=1)),
        lambda: Dataset.zip(slices(X).shuffle(COUNT), slices(np.ones(COUNT))),
        lambda: Dataset.zip(rows(), rows()).map(lambda a, b: (a[0] + b[0], a[1] + b[1])),
        lambda: on_image(lambda x: flip(x, seed=3), slices(X, Y), num_parallel_calls=16),
        lambda: rows(MASKS).map(flipped_together),
        lambda: rows(MASKS).map(cropped_together),
        lambda: twice(lambda x: flip(x, seed=1), lambda y: flip(y, seed=1)),
        lambda: twice(Flip(seed=1), Flip(seed=1)),
        lambda: twice(lambda x: tf.image.random_contrast(x, 0.5, 1), keep),
        lambda: twice(lambda x: tf.cond(tf.random.uniform([]) < 0.5, lambda: x[..., ::-1], lambda: x), keep),
        lambda: twice(cut_and_put_back, keep),
        lambda: twice(keep, lambda y: tf.image.resize(y, (6, 6))),
        lambda: twice(bigger("bilinear"), lambda y: bigger("bilinear")(tf.one_hot(y[..., 0], 3))),
        lambda: twice(bigger("bilinear"), lambda y: tf.cast(bigger("bilinear")(y) > 0.5, tf.int32)),
        lambda: on_image(lambda x: x @ np.random.RandomState(0).rand(3, 3).astype("float32")),
        lambda: on_image(lambda x: tf.numpy_function(lambda a: a * random.random(), [x], tf.float32)),
        lambda: on_image(seeded_by_python),
        lambda: under_a_global_seed(slices(X, Y).repeat()),
        lambda: on_image(Flip(seed=1), slices(X, Y)),
        lambda: with_seeds(
            Dataset.random(1, rerandomize_each_iteration=True), tf.image.stateless_random_flip_up_down
        ),
        with_a_look_first,
        lambda: dropping("take", 3),
        read_only_later,
        lambda: by_two_seeds(0),
        lambda: flipped_in_a_branch(-2),
        lambda: left_out_by_a_flag(on_image(flip)),
        lambda: on_image(JitterByChoice()),
        lambda: Dataset.zip(slices(X), slices(Y).filter(lambda y: y >= 0)),
        lambda: slices(X, np.arange(COUNT) % 4),
        lambda: on_image(JitterInPython()),
        lambda: on_image(fixed_order),
        lambda: twice(lambda x: tf.roll(x, tf.random.uniform([], 0, 3, tf.int32), -1), keep),
        lambda: twice(bigger("area"), lambda y: tf.round(bigger("area")(y)), MASKS // 2),
        lambda: slices(X, Y),
        lambda: rows(SORTED // 3).concatenate(rows(SORTED // 3)),
        lambda: slices(X, np.linspace(0, 1, COUNT)),
    ],
}


@pytest.mark.parametrize(
    ("code", "make"), [(code, make) for code, makers in PIPELINES.items() for make in makers]
)
def test_a_pipeline_gets_its_own_finding_at_one_of_its_lines(code, make):
    found = watched(lambda: fit(make().batch(16)))
    assert {each.code for each in found} == {code} - {None}
    assert all(each.file == __file__ for each in found)


def test_a_zip_is_reported_exactly_if_its_pairs_part():
    for code in ("misaligned-zip", None):
        for make in PIPELINES[code][:3]:
            pairs = zip(*epoch(make().batch(COUNT)), strict=True)
            rows_of_x = {row.tobytes(): number for number, row in enumerate(X)}
            assert all(Y[rows_of_x[x.tobytes()]] == y for x, y in pairs) == (code is None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("my pictures")
    for number in range(COUNT):
        (root / f"class{number % 4}").mkdir(exist_ok=True)
        Image.new("RGB", (16, 12)).save(root / f"class{number % 4}" / f"{number}.png")
    return root


def subset(folder, name, **options):
    options = {"image_size": (12, 16), "validation_split": 0.25, "seed": 1, "verbose": False} | options
    return keras.utils.image_dataset_from_directory(folder, subset=name, **options)


def flow(folder, rescale=None, **options):
    maker = tf.keras.preprocessing.image.ImageDataGenerator(rescale=rescale, validation_split=0.25)
    return maker.flow_from_directory(folder, (6, 6), batch_size=16, **options)


def flipping():
    return tf.keras.preprocessing.image.ImageDataGenerator(horizontal_flip=True)


def two_flows(seed):
    return (
        pair for pair in zip(flipping().flow(X, seed=seed), flipping().flow(MASKS, seed=seed), strict=True)
    )


def scaled(dataset):
    return on_image(lambda x: x / 255, dataset)


def labelled(folder, order):
    paths = sorted(map(str, folder.glob("*/*.png")))
    return {"x": slices(paths, order * 4 // COUNT).shuffle(COUNT).batch(16)}


def split_by_number(dataset):
    training = dataset.enumerate().filter(lambda number, _: number % 5 > 0)
    validation = dataset.enumerate().filter(lambda number, _: number % 5 == 0)
    x, held_out = (each.map(lambda _, row: row).batch(16) for each in (training, validation))
    return {"x": x, "validation_data": held_out}


FITS = {
    "overlapping-validation": [
        lambda f: {"x": flow(f), "validation_data": flow(f, subset="validation")},
        lambda f: split_twice(2),
        lambda f: {"x": subset(f, "training"), "validation_data": subset(f, "training")},
        lambda f: {"x": X[Y * 9], "y": Y, "validation_split": 0.2},
        lambda f: {"x": rows().batch(16), "validation_data": (X[300:], Y[300:])},
    ],
    "unlike-validation": [
        lambda f: {"x": X, "y": SORTED // 3, "validation_split": 0.2},
        lambda f: {"x": X[::4], "y": {"class": SORTED[::4]}, "validation_split": 0.2},
        lambda f: {"x": X, "y": SORTED, "validation_split": 0.2, "using": model(loss="mse")},
        lambda f: {
            "x": subset(f, "training", shuffle=False).unbatch().shuffle(COUNT).batch(16),
            "validation_data": subset(f, "validation", shuffle=False),
        },
        lambda f: {"x": X, "y": Y, "validation_data": (X * 255, Y)},
        lambda f: {"x": scaled(rows()).batch(16), "validation_data": slices(X, Y).batch(16)},
        lambda f: {"x": scaled(rows()).batch(16), "validation_data": (X + 1, Y)},
        lambda f: {"x": flow(f, 1 / 255), "validation_data": flow(f)},
    ],
    "unmixed-batches": [
        lambda f: {"x": X, "y": SORTED, "shuffle": False},
        lambda f: {"x": slices(X, SORTED).batch(16).shuffle(25)},
        lambda f: {"x": subset(f, "training", shuffle=False, batch_size=16)},
        lambda f: {"x": flow(f, shuffle=False)},
    ],
    "unpaired-augmentation": [
        lambda f: {"x": X, "y": MASKS, "using": model(Flip(), keras.layers.Dense(3))},
        lambda f: {"x": twice(flip, keep, CORNERS).batch(16), "using": model(loss="mse")},
        lambda f: {"x": flipping().flow(X, MASKS)},
        lambda f: {"x": flipping().flow(X, CORNERS)},
        lambda f: {"x": X, "y": CORNERS, "using": model(Flip(), keras.layers.Flatten(), loss="mse")},
    ],
    "misaligned-zip": [lambda f: {"x": two_flows(None)}, lambda f: labelled(f, Y.argsort())],
    "leaking-split": [lambda f: split_by_number(rows())],
    "frozen-draw": [lambda f: {"x": X, "y": Y, "using": model(Jitter())}],
    None: [
        lambda f: {"x": two_flows(1)},
        lambda f: split_twice(1),
        lambda f: split_by_number(shuffled_once(1)),
        lambda f: labelled(f, np.arange(COUNT)),
        lambda f: {
            "x": subset(f, "training", validation_split=0.5),
            "validation_data": subset(f, "validation", validation_split=0.5, batch_size=4).skip(1),
        },
        lambda f: {"x": X[Y * 9, 0, 0], "y": Y, "validation_split": 0.2},
        lambda f: {"x": X * (Y > 1)[:, None, None, None].astype("float32"), "y": Y, "validation_split": 0.2},
        lambda f: {"x": X, "y": Y % 2, "validation_data": (X / 2, Y * 0)},
        lambda f: {"x": twice(flip, keep, X[:, 0, :4, 0]).batch(16), "using": model(loss="mse")},
        lambda f: {"x": X, "y": SORTED, "shuffle": False, "using": model(loss="mse")},
        lambda f: {"x": X, "y": tf.sparse.from_dense(Y), "shuffle": False},
        lambda f: {"x": flow(f, subset="training"), "validation_data": flow(f, subset="validation")},
        lambda f: {"x": X, "y": Y, "validation_split": 0.2},
        lambda f: {
            "x": X,
            "y": np.arange(COUNT) // 2 * 7 % 200,
            "validation_split": 0.2,
            "using": model(loss="mse"),
        },
        lambda f: {"x": X, "y": SORTED},
        lambda f: {"x": X, "y": SORTED, "shuffle": False, "batch_size": COUNT},
        lambda f: {"x": scaled(rows()).batch(16), "validation_data": slices(X / 255, Y).batch(16)},
        lambda f: {"x": X, "y": Y, "using": model(Flip(), keras.layers.GlobalMaxPooling2D())},
    ],
}


@pytest.mark.parametrize(("code", "make"), [(code, make) for code, makers in FITS.items() for make in makers])
def test_a_fit_gets_its_own_finding(code, make, folder):
    assert {each.code for each in watched(lambda: fit(**make(folder)))} == {code} - {None}


def test_a_folder_is_to_be_packed_only_if_that_gives_the_same_examples(folder):
    def cure(**options):
        dataset = keras.utils.image_dataset_from_directory(
            folder, image_size=(3, 4), verbose=False, **options
        )
        return Examiner().training(None, {"x": dataset}, None)[0].cure

    assert "tfspeed pack" in cure()
    assert "tfspeed pack" not in cure(labels=Y.tolist())
    assert "tfspeed pack" not in cure(validation_split=0.5, subset="training", seed=1)


def test_a_finding_cites_the_line_that_gives_the_argument_to_a_helper():
    def script():
        fit(X, SORTED, validation_split=0.2)

    [found] = watched(script)
    assert found.line == script.__code__.co_firstlineno + 1


def test_a_finding_cites_the_line_that_names_the_interpolation():
    def resized(method):
        return rows(MASKS).map(lambda x, mask: (x, tf.image.resize(mask, (12, 12), method))).batch(8)

    def script():
        fit(resized("bicubic"))

    [found] = watched(script)
    assert (found.code, found.line) == ("interpolated-labels", script.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("shuffled", [True, False])
def test_predictions_and_labels_come_from_two_readings(shuffled):
    predictor = keras.Sequential([keras.layers.GlobalMaxPooling2D()])
    held_out = (rows() if shuffled else slices(X, Y)).batch(64)

    def predict():
        return predictor.predict(held_out, verbose=0)

    def labels():
        return [y for _, y in held_out]

    def compare():
        return predictor.predict(held_out, verbose=0).argmax(1) == Y

    expected = ["shuffled-predictions"] * shuffled
    for script in (lambda: (predict(), labels()), lambda: (labels(), predict()), compare):
        assert [each.code for each in watched(script)] == expected
    assert watched(lambda: (predict(), list(held_out.take(4)))) == []

    def count():
        examples = 0
        for x, _ in held_out:
            examples += len(x)
        return (predictor.predict(held_out, verbose=0).argmax(1) == 0).sum() / examples

    def first_batch():
        return predictor.predict(held_out.take(1), verbose=0), [y for _, y in held_out.take(1)]

    assert watched(count) == []
    assert [each.code for each in watched(first_batch)] == expected


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Dataset.zip(slices(X).shuffle(COUNT), slices(Y)), {"misaligned-zip"}),
        (lambda: Dataset.zip(slices(X).shuffle(COUNT), rows()), set()),
        (lambda: Dataset.zip(slices(X).shuffle(COUNT).map(flip), slices(X[..., :1])), set()),
        (lambda: Dataset.zip(slices(X).shuffle(COUNT), slices(MASKS)), {"misaligned-zip"}),
        (lambda: Dataset.zip(slices(X).shuffle(COUNT), slices(X[:, :4]).shuffle(COUNT)), set()),
        (lambda: twice(bigger("area"), bigger("area")), {"interpolated-labels"}),
        (lambda: twice(bigger("area"), bigger("area"), (X[..., :1] * 255).astype("uint8")), set()),
        (lambda: rows(MASKS).map(lambda x, y: {"image": flip(x), "mask": y}), {"unpaired-augmentation"}),
    ],
)
def test_without_a_loss_the_data_must_show_what_its_targets_are(make, expected):
    assert {each.code for each in Examiner().dataset(make().batch(16), None, trains=True)} == expected


@pytest.mark.parametrize(("seed", "expected"), [(1, []), (2, ["overlapping-validation"])])
def test_a_subset_that_is_read_after_the_training(seed, expected, folder):
    examiner = Examiner()
    examiner.dataset(subset(folder, "training"), None, trains=True)
    found = examiner.dataset(subset(folder, "validation", seed=seed), None, trains=False)
    assert [each.code for each in found] == expected


def test_looking_moves_no_seed_and_keeps_no_dataset():
    def after(look):
        keras.utils.set_random_seed(1)
        layer, numbers = Flip(), tf.random.Generator.from_seed(1)
        mixed = slices(X * 255, MASKS).shuffle(COUNT)
        changed = mixed.skip(COUNT - 8).map(lambda x, y: (layer(x) / 255 + numbers.normal([]), layer(y)))
        dataset = changed.map(lambda x, y: (x, tf.round(bigger("area")(y)))).batch(4)
        look(dataset, mixed.take(COUNT - 8).batch(4))
        return weakref.ref(mixed), (
            epoch(dataset),
            random.random(),
            np.random.rand(),
            float(tf.random.normal([])),
        )

    examiner, found = Examiner(), []
    kept, looked = after(
        lambda x, v: found.extend(examiner.training(model(), {"x": x, "validation_data": v}, None))
    )
    assert {"interpolated-labels", "unlike-validation", "leaking-split"} <= {each.code for each in found}
    np.testing.assert_equal(looked, after(lambda *_: None)[1])
    gc.collect()
    assert kept() is None


def test_neither_a_look_nor_a_probe_reads_from_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"row\n" * COUNT)
    os.close(writing)
    lines = tf.data.TextLineDataset(f"/dev/fd/{reading}")
    dataset = lines.map(lambda line: (line, tf.strings.length(line))).batch(16)
    assert Examiner().training(None, {"x": dataset}, None) == []
    with pytest.raises(Refusal):
        Prober(Budget(60)).sample(outline(dataset), 1, 60)
    assert len(os.read(reading, 8 * COUNT)) == 4 * COUNT
    os.close(reading)


def test_a_step_that_draws_with_numpy():
    weight = tf.Variable(1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = weight * np.random.normal()
        return tape.gradient(loss, [weight])

    [found] = watched(step)
    assert (found.code, found.line) == ("frozen-draw", step.python_function.__code__.co_firstlineno + 3)


def test_a_step_that_reads_an_iterator_of_its_own():
    weight = tf.Variable(1.0)

    def train():
        batches = iter(slices(X).shuffle(COUNT).cache().batch(2).repeat())

        @tf.function(autograph=False)
        def step():
            with tf.GradientTape() as tape:
                loss = weight * tf.reduce_sum(next(batches))
            return tape.gradient(loss, [weight])

        step(), step()

    assert [each.code for each in watched(train)] == ["frozen-shuffle"]


def test_a_spectrogram_is_no_oversized_picture():
    sounds = slices(np.zeros((8, 2048), "float32"), Y[:8])
    spectra = on_image(lambda x: tf.abs(tf.signal.stft(x, 64, 32))[..., None], sounds)
    assert (
        Examiner().training(None, {"x": on_image(lambda x: tf.image.resize(x, (8, 8)), spectra)}, None) == []
    )

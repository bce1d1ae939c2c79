import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from PIL import Image
from support.keras_models import chain, run_file

import tfspeed
from tfspeed.inference.data.preparation import prepare_models
from tfspeed.inference.settings import CompressSettings

# The class is the brightness, so only the right range gives the right answers.
SHAPE, Y = (4, 4, 1), np.arange(90) % 3
LEVELS = np.array([40, 120, 200])
X = (LEVELS[Y, None, None, None] + np.random.default_rng(0).integers(-25, 25, (90, *SHAPE))).astype("uint8")


def scaled(x, to):
    return np.float32(to[0] + x * ((to[1] - to[0]) / 255))


def trained_on(to, *first):
    """It gives the class whose level is nearest to the image's mean."""
    model = chain(*first, layers.Flatten(), layers.Dense(3, "softmax", name="kind"), shape=SHAPE)
    levels, sharpness = scaled(LEVELS, to), 200 / (to[1] - to[0]) ** 2
    model.layers[-1].set_weights([np.tile(sharpness * levels / 16, (16, 1)), -sharpness * levels**2 / 2])
    return model


def prepared(model, data, train_data=None, **options):
    return prepare_models(model, data, train_data, CompressSettings(**options).checked())[0][0]


def npz(folder):
    np.savez(folder / "data.npz", x=X, y=Y)
    return folder / "data.npz"


def images(folder):
    for number, (image, label) in enumerate(zip(X, Y, strict=True)):
        (place := folder / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(place / f"{number}.png")
    return folder / "images"


def packed(source, **options):
    tfspeed.pack(source, source.parent / "pack", **options)
    return source.parent / "pack"


@pytest.mark.parametrize(
    "make",
    [
        lambda _: (X, Y),
        lambda _: (X.astype("int64"), Y),
        lambda _: (X.astype("float32"), Y),
        lambda _: (X.astype("uint16") * 257, Y),
        lambda _: (X, np.eye(3)[Y]),
        lambda _: tf.data.Dataset.from_tensor_slices((X, Y)).batch(7),
        npz,
        images,
        lambda folder: packed(npz(folder)),
        lambda folder: packed(images(folder), channels=1),
    ],
)
def test_the_labels_settle_the_range_for_every_source(make, tmp_path):
    one = prepared(trained_on((0, 1)), make(tmp_path))
    assert one.scaling.to == (0, 1)
    assert 0.8 < one.splits.calibration.x[0].max() < 0.9


@pytest.mark.parametrize("to", [(0, 255), (-1, 1)])
def test_the_labels_settle_other_ranges(to):
    assert prepared(trained_on(to), (X, Y)).scaling.to == to


@pytest.mark.parametrize("io_dtype", [None, "uint8"])
def test_the_file_scores_what_is_reported(io_dtype):
    result = tfspeed.compress(trained_on((0, 1)), (X, Y), io_dtype=io_dtype, serving=False)
    [record] = result.report.parts
    fed = X if io_dtype else scaled(X, (0, 1))
    assert record.chosen.scores[0].value == np.mean(run_file(result.tflite, fed)["kind"].argmax(-1) == Y) == 1
    assert record.pixel_range == (0, 1)
    assert "takes pixels from 0 to 1" in record.notes[0]
    if io_dtype:  # although no pixel of the data is white
        [given] = Interpreter(model_content=result.tflite).get_input_details()
        assert given["quantization"] == (pytest.approx(1 / 255), 0)


def blind_to_scale(flipped):
    """Its answers are the same for any positive multiple of its input. Some of the labels are wrong."""
    y = np.arange(400) % 2
    x = np.uint8(np.eye(2)[y].repeat(8, axis=1).reshape(-1, *SHAPE) * 200)
    model = chain(layers.Flatten(), layers.Dense(2, "softmax"), shape=SHAPE)
    model.set_weights([np.eye(2).repeat(8, axis=0) * 0.35, np.zeros(2)])
    return model, (x, y ^ (np.arange(400) < flipped))


def test_a_range_under_which_the_model_is_sure_of_its_mistakes_is_ruled_out():
    with pytest.raises(ValueError, match="do not tell 0,1 from -1,1"):
        prepared(*blind_to_scale(flipped=40))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (trained_on((0, 1)), X), "no labels"),
        (lambda: (trained_on((0, 1)), X.astype("int32")), "no labels"),
        (lambda: (trained_on((0, 1)), (X, np.sort(Y))), "do not tell"),
        (lambda: blind_to_scale(flipped=0), "do not tell 0,255 from 0,1"),
        (lambda: (trained_on((-1.5, 2.7)), (X, Y)), "centred"),
        (lambda: (trained_on((0, 1), layers.BatchNormalization()), X), "no labels"),
        (lambda: (trained_on((0, 1), layers.UnitNormalization(axis=(1, 2))), X), "no labels"),
    ],
)
def test_without_evidence_the_option_is_asked_for(make, message):
    model, data = make()
    with pytest.raises(ValueError, match=f"{message}.*--pixel-range"):
        prepared(model, data)
    assert prepared(model, data, pixel_range=(0, 2)).scaling.to == (0, 2)


def normalizing(to):
    return layers.Normalization(mean=scaled(X, to).mean(), variance=scaled(X, to).var())


@pytest.mark.parametrize(
    ("make", "to"),
    [
        (lambda: [layers.RandomFlip(), layers.Rescaling(1 / 127.5, -1)], (0, 255)),
        (lambda: [layers.Lambda(lambda x: x / 255)], (0, 255)),
        (lambda: [layers.Reshape((16,)), layers.Embedding(256, 1)], (0, 255)),
        (lambda: [normalizing((0, 255))], (0, 255)),
        (lambda: [normalizing((-1, 1))], (-1, 1)),
    ],
)
def test_the_first_layers_settle_the_range_without_labels(make, to):
    assert prepared(trained_on((0, 1), *make()), X).scaling.to == to


def test_the_statistics_of_a_batch_norm_settle_the_range():
    model = chain(layers.Conv2D(4, 2), layers.BatchNormalization(momentum=0), shape=SHAPE)
    model(scaled(X, (0, 1)), training=True)
    assert prepared(model, X).scaling.to == (0, 1)


def test_the_labels_count_for_more_than_a_rescaling_layer():
    assert prepared(trained_on((0, 1 / 255), layers.Rescaling(1 / 255)), (X, Y)).scaling.to == (0, 1)


@pytest.mark.parametrize("x", [X.astype("float32"), scaled(X, (0, 1)), X // 128, X.astype("int64") // 16])
def test_what_need_not_be_pixels_is_fed_as_it_is(x):
    assert prepared(trained_on((0, 1)), x).splits.final.x[0].max() == pytest.approx(x.max(), rel=0.01)


def test_training_data_is_scaled_although_the_held_out_data_needs_none():
    splits = prepared(trained_on((0, 1)), (scaled(X, (0, 1)), Y), (X, Y)).splits
    assert max(splits.calibration.x[0].max(), splits.training.x[0].max()) < 1


def test_columns_beside_an_image_are_not_scaled():
    given = [keras.Input(SHAPE), keras.Input((1,))]
    model = keras.Model(given, layers.Concatenate()([layers.Flatten()(given[0]), given[1]]))
    image, column = prepared(model, [X, np.uint8(Y[:, None])], pixel_range=(0, 1)).splits.final.x
    assert (image.max() < 1, column.max()) == (True, 2)


def test_a_target_image_is_on_the_scale_of_the_output():
    final = prepared(chain(layers.Rescaling(1 / 255), layers.PReLU(), shape=SHAPE), (X, X)).splits.final
    np.testing.assert_allclose(final.y[0], final.x[0] / 255, rtol=1e-6)

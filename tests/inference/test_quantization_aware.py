from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.keras_models import inputs_for, kinds, of_image, residual, run_file

import tfspeed
from tfspeed.inference.litert import flatbuffer
from tfspeed.inference.surgery.fake_quantization import RoundedActivation


@pytest.fixture(scope="module")
def trained():
    model = of_image(residual)
    aware, x = tfspeed.quantization_aware(model), inputs_for(model, 64)
    start = aware.get_layer("inner").layer.kernel.numpy()
    aware.compile(keras.optimizers.Adam(1e-4), {"classes": "kl_divergence"})
    aware.fit(x, model(x), batch_size=16, shuffle=False, verbose=0)
    return model, aware, x, start


def test_it_learns_through_the_rounding_and_stays_near_the_original(trained):
    model, aware, x, start = trained
    assert "BatchNormalization" not in kinds(aware)
    assert np.mean(aware.get_layer("inner").layer.kernel.numpy() != start) > 0.5
    assert 0 < np.abs(aware(x) - model(x)).max() < 0.05


def test_its_file_is_int8_throughout_and_gives_what_training_saw(trained, tmp_path):
    _, aware, x, _ = trained
    aware.save(tmp_path / "aware.keras")
    result = tfspeed.compress(tmp_path / "aware.keras", x, max_drop=0.5, serving=False)
    file = flatbuffer.parse(result.tflite)
    floats = [k for k, op in flatbuffer.operators(file) if file.subgraphs[0].tensors[op.outputs[0]].type == 0]
    assert floats == ["DEQUANTIZE"]
    np.testing.assert_allclose(run_file(result.tflite, x)["classes"], aware(x), atol=0.02)


def test_one_that_was_never_fitted_or_is_aware_already_is_refused(trained):
    model, aware, x, _ = trained
    with pytest.raises(ValueError, match="fit it first"):
        tfspeed.compress(tfspeed.quantization_aware(model), x)
    with pytest.raises(ValueError, match="already"):
        tfspeed.quantization_aware(aware)


def test_a_skipped_layer_is_not_wrapped(trained):
    aware = tfspeed.quantization_aware(trained[0], skip=["stem"])
    assert [type(aware.get_layer(name)).__name__ for name in ("stem", "inner")] == ["Conv2D", "RoundedKernel"]


@pytest.mark.parametrize(("outlier_counts", "sign"), [(False, 1), (True, -1)])
def test_a_range_learns_to_give_up_an_outlier_only_if_it_does_not_count(outlier_counts, sign):
    layer, values = RoundedActivation(), np.linspace(0, 1, 1000, dtype="float32")
    values[-1], counts = 100, np.arange(1000) < 999 + outlier_counts
    layer(values, training=True)
    layer.stretch.assign(-0.02)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(layer(values, training=True) - values) * counts)
    assert np.sign(tape.gradient(loss, layer.stretch)) == sign


def test_token_numbers_are_not_rounded():
    steps = [keras.Input((2, 2)), keras.layers.Flatten(), keras.layers.Embedding(5000, 4)]
    model, tokens = keras.Sequential(steps), np.array([[[1, 2], [3000, 4999]]], "float32")
    aware = tfspeed.quantization_aware(model)
    np.testing.assert_allclose(aware(tokens, training=True), model(tokens), atol=1e-3)


def test_a_model_that_an_earlier_version_saved_loads_and_gives_the_same():
    folder = Path(__file__).parent / "version1"
    aware, saved = keras.saving.load_model(folder / "aware.keras"), np.load(folder / "outputs.npz")
    assert kinds(aware) == ["RoundedActivation", "RoundedKernel", "RoundedActivation"]
    np.testing.assert_allclose(aware(saved["x"]), saved["y"], atol=1e-5)

import functools
import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from support.keras_models import chain, inputs_for, of_image, randomized, residual, run_file

import tfspeed
from tfspeed.inference import source_model
from tfspeed.inference.litert import convert, flatbuffer, int8, runtime
from tfspeed.inference.search import driver, model_search, serving
from tfspeed.inference.settings import CompressSettings


def compress(model, data, **options):
    result = tfspeed.compress(model, data, serving=False, **options)
    [record] = result.report.parts
    return result, record, {file.recipe: file for file in record.files}


def search(scratch, model, data, train_data, **options):
    """As `compress`, with settings that it does not offer."""
    settings = CompressSettings(serving=False, **options)
    _, report = driver.run_search(model, data, train_data, settings, scratch, lambda *_: None)
    [record] = report.parts
    return report, record, {file.recipe: file for file in record.files}


def codes(report):
    return {decision.rewrite: decision.code for decision in report.decisions}


@pytest.fixture(scope="module")
def classifier():
    """With its clearest examples, so that no processor's rounding changes a class."""
    model = chain(
        layers.Dense(64, "relu", name="hidden"), layers.Dense(3, "softmax", name="kind"), shape=(32,)
    )
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    x = inputs_for(model, 6000)
    scores = model(x).numpy()
    clear = np.argsort(np.diff(np.sort(scores))[:, -1])[-1200:]
    return model, x[clear], scores[clear].argmax(-1)


def test_the_file_is_smaller_is_the_one_described_and_leaves_the_model_alone(classifier, tmp_path):
    model, x, y = classifier
    before = model.get_weights()
    result, record, files = compress(model, (x[:400], y[:400]))
    assert list(files) == ["float32", "float16", "dynamic range", "int8"]
    assert record.met
    assert len(result.tflite) == record.chosen.bytes < 0.6 * files["float32"].bytes
    assert (record.calibration_examples, record.search_examples, record.final_examples) == (100, 150, 150)
    assert files["float32"].multiply_adds == 32 * 64 + 64 * 3
    assert not files["float32"].on_front
    assert (run_file(result.tflite, x[400:])["kind"].argmax(-1) == y[400:]).all()
    assert all(map(np.array_equal, before, model.get_weights()))
    assert json.loads(json.dumps(result.report.to_dict(), allow_nan=False))["compress"]["goal"] == "latency"
    assert record.chosen.recipe in repr(result)
    result.save(tmp_path / "best.tflite")
    assert (tmp_path / "best.tflite").read_bytes() == result.tflite


def test_channels_go_without_training_where_there_is_data_enough(classifier):
    model, x, y = classifier
    result, record, _ = compress(model, (x, y), max_drop=0.1)
    assert record.chosen.recipe.startswith("narrowed")
    assert result.model.get_layer("hidden").units < 64
    assert np.mean(run_file(result.tflite, x)["kind"].argmax(-1) == y) > 0.85


def test_training_data_brings_pruned_files(classifier, tmp_path):
    model, x, y = classifier
    options = {"max_drop": 0.3, "goal": "size", "trained_shares": (0.6,), "sparsities": (0.5,)}
    report, record, files = search(tmp_path, model, (x[::3], y[::3]), (x[1::3], y[1::3]), **options)
    dense, sparse = (files[f"narrowed to 60%, fine-tuned, {r}float32"] for r in ("", "50% sparse, "))
    assert sparse.gzipped_bytes < 0.75 * dense.gzipped_bytes
    assert record.chosen.bytes <= 1.02 * min(file.bytes for file in record.files if file.fits)
    assert codes(report)["int8, quantization-aware"] == "not-needed"


def test_a_file_that_fails_only_on_the_final_examples_is_not_delivered(classifier, monkeypatch):
    model, x, y = classifier
    honest = model_search.ModelSearch.predict

    def predict(self, content, examples):
        spoiled = examples is self.model.splits.final and content != self.candidates[0].content
        return [np.roll(output, int(spoiled), axis=1) for output in honest(self, content, examples)]

    monkeypatch.setattr(model_search.ModelSearch, "predict", predict)
    result, record, _ = compress(model, (x[:100], y[:100]))
    assert codes(result.report)["int8"] == "not-confirmed"
    assert (record.met, record.chosen.recipe) == (False, "float32")
    assert record.verdict().startswith("Nothing compressed fits the budget. The file is the model as it is")


def test_the_layer_that_int8_ruins_is_found(tmp_path):
    # One channel of the first layer is huge and is never read, so the other channels round to nothing.
    names = ("loud", "deaf", "calm", "last")
    model = chain(*(layers.Dense(32, "relu", name=name) for name in names), shape=(32,))
    model.get_layer("loud").bias.assign([1e4] + [0] * 31)
    model.get_layer("deaf").kernel.assign(model.get_layer("deaf").kernel * (np.arange(32) > 0)[:, None])
    x = inputs_for(model, 200)
    report, record, files = search(tmp_path, model, x, -x, epochs=1, max_drop=0.15, trained_shares=())
    assert record.metrics[0].name == "closeness"
    assert files["int8"].scores[0].drop > 0.5
    assert files["int8, sensitive layers in float"].fits
    assert files["int8, sensitive layers in float"].detail == "in float: loud, deaf"
    assert "int8, quantization-aware" in codes(report)


def test_a_dead_channel_keeps_its_bias_in_int8():
    model = chain(layers.Dense(4, name="out"), shape=(8,))
    model.set_weights([model.get_weights()[0] * [1, 1, 1, 0], np.float32([0, 0, 0, 2])])
    _, _, files = compress(model, inputs_for(model, 300))
    assert files["int8"].scores[0].drop < 0.1


def test_a_transposed_convolution_keeps_a_dead_channels_bias_and_counts_its_work():
    model = chain(layers.Conv2D(8, 1), layers.Conv2DTranspose(4, 2, 2), shape=(3, 3, 5))
    last = model.layers[-1]
    last.set_weights([last.get_weights()[0] * np.float32([[1], [1], [1], [0]]), np.float32([0, 0, 0, 2])])
    _, _, files = compress(model, inputs_for(model, 60), max_drop=1)
    assert files["int8"].scores[0].drop < 0.2
    assert files["int8"].multiply_adds == 9 * (5 * 8 + 8 * 4 * 4)


def test_names_that_python_reserves_are_spelled_otherwise_and_work_is_counted_for_one_example(tmp_path):
    given = [keras.Input((3,), name=name) for name in ("class", "self", "Size")]
    model = keras.Model(given, layers.Dense(2)(layers.Dense(5, "relu")(layers.Concatenate()(given))))
    x = inputs_for(model)
    content = convert.convert_original(
        source_model.as_source("", model, source_model.input_specs(model)), x, 4, tmp_path
    )[1]
    content = flatbuffer.with_signature_names(content)
    runner = runtime.Runner(content, x, 4, 1)
    assert [d["name"] for d in runner.interpreter.get_input_details()] == ["class_", "self_", "Size"]
    np.testing.assert_allclose(*run_file(content, *x).values(), model(x), atol=1e-5)
    assert flatbuffer.multiply_adds(content, runner.tensor_shapes) == 4 * (9 * 5 + 5 * 2)


@pytest.mark.parametrize(
    ("path", "layer"),
    [("net/dense_1/MatMul", "dense_1"), ("net_1/dense_1/MatMul", "dense"), ("other/scope/Add", "scope")],
)
def test_an_op_is_named_after_its_layer_however_keras_numbers_them(path, layer):
    assert flatbuffer.layer_in(path, {"net", "dense", "dense_1"}) == layer


def test_several_inputs_and_outputs_keep_their_order_names_dtypes_and_metrics():
    words, numbers = keras.Input((5,), dtype="int32", name="words"), keras.Input((3,), name="amounts")
    both = layers.Concatenate()([layers.GRU(8)(layers.Embedding(20, 8)(words)), numbers])
    outputs = [layers.Dense(1, name="price")(both), layers.Dense(3, "softmax", name="kind")(both)]
    model = randomized(keras.Model([words, numbers], outputs))
    model.compile(loss=["mse", "sparse_categorical_crossentropy"], metrics={"price": "mae"})
    rng = np.random.default_rng(0)
    x = [rng.integers(20, size=(80, 5)), rng.normal(size=(80, 3))]
    price, kind = (output.numpy() for output in model(x))
    data = ({"amounts": x[1], "words": x[0]}, {"kind": kind.argmax(-1), "price": price[:, 0] + 1})
    result, record, files = compress(model, data, max_drop="20%")
    assert [(m.name, m.higher_is_better, round(m.original, 3)) for m in record.metrics] == [
        ("mae", False, 1),
        ("accuracy", True, 1),
    ]
    assert "int8" in files
    file = Interpreter(model_content=result.tflite)
    ends = [(d["name"], d["dtype"]) for d in (*file.get_input_details(), *file.get_output_details())]
    assert ends == [("words", np.int32), ("amounts", np.float32), ("price", np.float32), ("kind", np.float32)]
    found = run_file(result.tflite, x[0].astype("int32"), x[1].astype("float32"))
    assert np.abs(found["price"] - price).mean() < 0.2 * price.std()


def test_mixed_precision_is_widened_and_integer_ends_are_given_when_asked():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = of_image(residual)
    finally:
        keras.config.set_dtype_policy("float32")
    result, record, files = compress(model, inputs_for(model, 60), io_dtype="uint8", max_drop=1, batch_size=4)
    file = Interpreter(model_content=result.tflite)
    assert {d["dtype"] for d in (*file.get_input_details(), *file.get_output_details())} == {np.uint8}
    assert files["int8, first layer in float"].detail == "in float: stem"
    assert (record.batch_size, record.input_shapes) == (4, ((None, 6, 6, 3),))


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_recurrent_model_gets_integer_ends(kind):
    model = chain(kind(8), layers.Dense(3, name="out"), shape=(5, 4))
    x = inputs_for(model, 60)
    result, record, _ = compress(model, x, io_dtype="int8", max_drop=0.2)
    file = Interpreter(model_content=result.tflite)
    [given], [made] = file.get_input_details(), file.get_output_details()
    assert (record.met, given["dtype"], made["dtype"]) == (True, np.int8, np.int8)
    (scale, zero), (out_scale, out_zero) = given["quantization"], made["quantization"]
    found = run_file(result.tflite, np.clip(np.round(x / scale + zero), -128, 127).astype("int8"))["out"]
    assert np.abs((found.astype(int) - out_zero) * out_scale - model(x)).mean() < 0.1 * np.std(model(x))


def test_a_missed_limit_is_named(classifier):
    with pytest.warns(UserWarning, match="misses --max-size and --io-dtype"):
        record = compress(classifier[0], classifier[1][:40], max_size=100, io_dtype="int8", budget=0)[1]
    assert record.missed == ("max_size", "io_dtype")


def test_a_stateful_layer_is_named():
    model = keras.Sequential([keras.Input((2, 3), batch_size=1), layers.GRU(2, stateful=True, name="memory")])
    with pytest.raises(ValueError, match=r"'memory' of .* is stateful"):
        compress(model, np.ones((40, 2, 3)))


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5", "ignore:Do not pass an")
def test_keras_2_is_named_and_the_advice_works(tmp_path):
    old = pytest.importorskip("tf_keras")
    model = old.Sequential([old.layers.LSTM(3, input_shape=(4, 2))])
    x = np.random.default_rng(0).normal(size=(40, 4, 2)).astype("float32")
    for name in ("old.keras", "old.h5"):
        model.save(str(tmp_path / name))
    for given in (model, tmp_path / "old.keras", tmp_path / "old.h5"):
        with pytest.raises(ValueError, match=r"Keras 2.*model\.export"):
            compress(given, x)
    model.export(str(tmp_path / "folder"))
    content = compress(tmp_path / "folder", x, budget=0)[0].tflite
    np.testing.assert_allclose(*run_file(content, x).values(), model(x), atol=1e-5)


def test_saved_models_and_h5_files_are_compared_against_the_best(classifier, tmp_path):
    model, x, y = classifier
    model.export(tmp_path / "good", verbose=False)
    poor = chain(layers.Dense(3, "softmax"), shape=(32,))
    poor.compile(loss="mse", metrics=["accuracy"])
    poor.save(tmp_path / "poor.h5")
    result, record, _ = compress([tmp_path / "good", tmp_path / "poor.h5"], (x[:200], y[:200]))
    assert (record.baseline.model, record.chosen.model, result.model) == ("good", "good", None)
    assert not any(file.fits for file in record.files if file.model == "poor")
    assert {file.model: file.parameters for file in record.files} == {
        "good": model.count_params(),
        "poor": 99,
    }
    assert "multiply-adds" in repr(result)


class Own(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)

    def call(self, x):
        return self.dense(x)


def test_a_subclassed_model_is_converted_and_a_spent_budget_gives_its_float_file():
    model, x = Own(), np.ones((40, 3)).cumsum(axis=0)
    expected = model(x)
    result, record, _ = compress(model, x, budget=0)
    assert (record.met, codes(result.report)["int8"]) == (False, "out-of-time")
    np.testing.assert_allclose(*run_file(result.tflite, x.astype("float32")).values(), expected, atol=1e-4)


def test_an_op_that_litert_lacks_is_named_with_its_layer():
    model = chain(layers.Dense(3), layers.Lambda(tf.math.bessel_i0e, name="bessel"), shape=(3,))
    with pytest.raises(ValueError, match=r"no kernel for BesselI0e \(in layer 'bessel'\)"):
        compress(model, inputs_for(model, 40))


def test_a_conversion_that_loses_weights_is_caught(classifier, monkeypatch):
    other, export = chain(layers.Dense(3, name="kind"), shape=(32,)), convert.export
    source = source_model.as_source("", other, source_model.input_specs(other))
    monkeypatch.setattr(convert, "export", lambda _, *rest: export(source, *rest))
    with pytest.raises(ValueError, match="gives other results"):
        compress(classifier[0], classifier[1][:40])


@pytest.mark.parametrize("name", ["code.keras", "code.h5"])
def test_code_in_a_model_file_is_not_run(tmp_path, name):
    chain(layers.Lambda(lambda x: x + 1, output_shape=(3,)), shape=(3,)).save(tmp_path / name)
    with pytest.raises(ValueError, match="safe mode"):
        compress(tmp_path / name, np.ones((40, 3)))


def test_without_the_extra_one_line_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_quantizer", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[compress\]"'):
        tfspeed.compress("model.keras", "data.npz")


def test_serving_names_the_fastest_call():
    seconds = iter([0.05, 0.004, 0.004, 0.002, 0.003])
    model = chain(layers.Dense(3), layers.BatchNormalization(), shape=(3,))
    calls = serving.compare_calls(
        source_model.as_source("", model, source_model.input_specs(model)),
        [np.ones((2, 3), "f")],
        time_call=functools.cache(lambda call: next(seconds)),
    )
    assert [call.name for call in calls][:3] == ["predict", "tf.function", "XLA"]
    assert [call.name for call in calls if call.fastest] == ["tf.function, BatchNorm folded"]


def test_an_output_that_another_is_made_from_stays_float_in_the_signature(tmp_path):
    given = keras.Input((8,), name="given")
    scores = layers.Dense(3, name="scores")(given)
    model = keras.Model(
        given, {"scores": scores, "grown": layers.Activation("exponential", name="grown")(scores)}
    )
    x = inputs_for(model, 50)
    content = convert.convert_original(
        source_model.as_source("model", model, source_model.input_specs(model)), [x], 1, tmp_path
    )[1]
    quantized = int8.quantize(content, int8.calibrate(content, [x], 1).whole, in_float=["grown"])
    np.testing.assert_allclose(
        run_file(flatbuffer.with_signature_names(quantized), x)["scores"], model(x)["scores"], atol=0.1
    )

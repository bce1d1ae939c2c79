"""The compression targets. Each baseline is the file that TensorFlow's own converter makes.

The searches train for many minutes, and only the timing of their files needs a quiet machine. Their results
are kept beside the models, and with TFSPEED_BENCHMARK_REUSE=1 those are timed again without a new search.
"""

import functools
import gzip
import os
import pickle
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tfspeed
from benchmarks.compress import models
from benchmarks.results import Result
from tfspeed.inference.litert.runtime import Runner, silenced
from tfspeed.inference.scoring import timing

EPOCHS = {"cnn": 1, "mobilenet": 3, "resnet": 3}  # of each fine-tuning
MAX_DROP = 0.01
data = functools.cache(models.data)


def kept(function):
    @functools.wraps(function)
    def remembered(*arguments):
        path = models.FOLDER / ("-".join([function.__name__, *map(str, arguments)]) + ".pickle")
        if not (os.environ.get("TFSPEED_BENCHMARK_REUSE") == "1" and path.exists()):
            result = function(*arguments)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(result))
        return pickle.loads(path.read_bytes())

    return remembered


def by_hand(model, calibration):
    """The float32 and the int8 file, as TensorFlow's guide makes them."""
    with tempfile.TemporaryDirectory() as folder, silenced():
        shape = (1, *model.input_shape[1:])
        model.export(folder, verbose=False, input_signature=[tf.TensorSpec(shape)])
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        plain = converter.convert()
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([example[None]] for example in calibration)
        return plain, converter.convert()


@kept
def converted(name):
    return by_hand(models.trained(name), data()[0][0][:300])


@kept
def searched(name, smaller, fine_tuned):
    result = tfspeed.compress(
        models.trained(name),
        data()[1],
        max_drop=MAX_DROP,
        max_size=len(converted(name)[0]) / smaller,
        train_data=data()[0] if fine_tuned else None,
        epochs=EPOCHS[name],
        serving=False,
    )
    return result.tflite, result.report.to_dict()["compress"]


def accuracy(content):
    x, y = data()[1]
    return float(np.mean(Runner(content, [x], 1, 1).predict([x])[0].argmax(-1) == y))


def medians(contents, x):
    """Seconds a call, at batch 1 on one thread, the files taking turns."""
    calls = [Runner(content, [x], 1, 1).time_one_call for content in contents]
    return np.median([[each.median for each in timing.latencies(calls)] for _ in range(3)], axis=0)


def _race(fine_tuned, smaller, faster):
    for name in EPOCHS:
        (plain, stock), (ours, record) = converted(name), searched(name, smaller, fine_tuned)
        chosen = next(file for file in record["files"] if file["chosen"])
        [score] = chosen["scores"]
        times = medians([plain, stock, ours], data()[1][0])
        size, speed = len(plain) / len(ours), times[0] / times[2]
        cells = {
            "Fine-tuned" if fine_tuned else "Not fine-tuned": name,
            "float32": f"{record['metrics'][0]['original']:.2%}, {len(plain) / 1e3:,.0f} kB, "
            f"{times[0] * 1e6:.0f} µs",
            "int8 by hand": f"{len(plain) / len(stock):.1f}x smaller, {times[0] / times[1]:.2f}x as fast",
            "Chosen": chosen["recipe"],
            "Drop (points)": f"{100 * score['drop']:.2f} ±{100 * score['drop_margin']:.2f}",
            "Smaller": f"{size:.1f}x",
            "Faster": f"{speed:.2f}x",
        }
        checks = {
            f"{size:.1f}x smaller, not {smaller}x": size >= smaller,
            f"{speed:.2f}x faster, not {faster}x": speed >= faster,
            "over the budget": chosen["fits"],
        }
        yield Result(cells, tuple(f"compress {name}: {what}" for what, met in checks.items() if not met))


def as_trained():
    return list(_race(False, smaller=3.5, faster=1.8))


def fine_tuned():
    return list(_race(True, smaller=8, faster=3))


@kept
def rescued():
    model, training = models.uneven(), data()[0]
    # Narrowing would add minutes of training, and is measured above.
    with mock.patch("tfspeed.inference.search.candidates._narrow", return_value=[]):
        result = tfspeed.compress(
            model, data()[1], max_drop=MAX_DROP, train_data=training, epochs=1, serving=False
        )
    plain, stock = by_hand(model, training[0][:300])
    return accuracy(plain) - accuracy(stock), result.report.to_dict()["compress"]


def damaged():
    def row(recipe, drop, margin, missed):
        cells = {
            "MobileNet with uneven channels": recipe,
            "Drop (points)": f"{100 * drop:.2f}" + (f" ±{100 * margin:.2f}" if margin else ""),
        }
        return Result(cells, (f"compress damaged: {recipe} drops {drop:.2%}",) * missed)

    damage, record = rescued()
    rows = [row("int8 by hand", damage, None, damage < 0.05)]
    for file in record["files"]:
        if file["recipe"].startswith("int8"):
            is_rescue = file["recipe"].endswith(("layers in float", "quantization-aware"))
            name = file["recipe"] + f" ({file['detail']})" * bool(file["detail"])
            [score] = file["scores"]
            rows.append(row(name, score["drop"], score["drop_margin"], is_rescue and not file["fits"]))
    return rows


@kept
def thinned(name, sparsity):
    keras.utils.set_random_seed(0)
    model, (x, y) = models.trained(name), data()[0]
    if sparsity:
        x, y = x[:30_000], y[:30_000]
        rate = keras.optimizers.schedules.CosineDecay(1e-3, len(x) // 64)
        model.compile(keras.optimizers.Adam(rate), model.loss)
        model.fit(x, y, batch_size=64, callbacks=[tfspeed.GradualPruning(sparsity)], verbose=0)
    kernels = np.concatenate([w.numpy().ravel() for w in model.weights if w.name == "kernel"])
    plain, stock = by_hand(model, x[:300])
    return float(np.mean(kernels == 0)), accuracy(plain), accuracy(stock), plain, stock


def sparsity():
    found = {share: thinned("cnn", share) for share in (0, 0.5, 0.75, 0.875)}
    times = medians([plain for *_, plain, _ in found.values()], data()[1][0])
    return [
        Result(
            {
                "Zeros in the CNN's kernels": f"{zeros:.1%}",
                "Accuracy, float32": f"{in_float:.2%}",
                "Accuracy, int8": f"{in_int8:.2%}",
                "Gzipped float32": f"{len(gzip.compress(plain)) / 1e3:,.0f} kB",
                "Gzipped int8": f"{len(gzip.compress(stock)) / 1e3:,.0f} kB",
                "Latency, float32": f"{seconds * 1e6:.0f} µs",
            },
            (f"compress sparsity: {zeros:.1%} zeros, not {share:.1%}",) * (abs(zeros - share) > 0.005),
        )
        for (share, (zeros, in_float, in_int8, plain, stock)), seconds in zip(
            found.items(), times, strict=True
        )
    ]


def _noise(count):
    return np.random.default_rng(0).uniform(-1, 1, (count, 224, 224, 3)).astype(np.float32)


@kept
def mobilenet_files():
    """Random weights, so only size and latency mean anything."""
    from tfspeed.inference import source_model
    from tfspeed.inference.litert import convert, flatbuffer, int8

    keras.utils.set_random_seed(0)
    model, x = keras.applications.MobileNet(weights=None), _noise(8)
    # With BatchNorm's first statistics the signal dies out, and with it every range that int8 is given.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)
    plain, stock = by_hand(model, x)
    with tempfile.TemporaryDirectory() as folder:
        source = source_model.as_source("MobileNet", model, source_model.input_specs(model))
        exported, content = convert.convert_original(source, [x], 1, folder)
        ranges = int8.calibrate(content, [x], 1).whole
        ours = {
            "dynamic range": convert.convert(exported, "int8"),
            "int8": int8.quantize(content, ranges),
            "int8, first layer in float": int8.quantize(content, ranges, int8.layers(content)[:1]),
        }
    return {
        "float32": plain,
        "int8 by hand": stock,
        **{k: flatbuffer.with_signature_names(v) for k, v in ours.items()},
    }


def mobilenet():
    files = mobilenet_files()
    times = medians(files.values(), _noise(1))
    return [
        Result(
            {
                "MobileNet 224, random weights": name,
                "Size": f"{len(content) / 1e6:.1f} MB",
                "Latency": f"{seconds * 1e3:.1f} ms",
                "Faster": f"{times[0] / seconds:.2f}x",
            }
        )
        for (name, content), seconds in zip(files.items(), times, strict=True)
    ]

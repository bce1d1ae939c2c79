"""Build small models with random weights, in which a wrong axis or a forgotten weight shows."""

import keras
import numpy as np
from keras import layers


def randomized(model, seed=0):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("moving_variance", "gamma"):
            weight.assign(rng.uniform(0.5, 2, weight.shape))
        elif weight.dtype == "float32":
            fan_in = np.prod(weight.shape[:-1]) if len(weight.shape) > 1 else 9
            weight.assign(rng.normal(0, fan_in**-0.5, weight.shape))
    return model


def inputs_for(model, count=5):
    rng = np.random.default_rng(1)
    arrays = [rng.normal(size=(count, *tensor.shape[1:])).astype("float32") for tensor in model.inputs]
    return arrays if len(arrays) > 1 else arrays[0]


def of_image(body, shape=(6, 6, 3)):
    image = keras.Input(shape, name="image")
    return randomized(keras.Model(image, body(image)))


def chain(*steps, shape=(6, 6, 3)):
    return randomized(keras.Sequential([keras.Input(shape), *steps]))


def normalized(x, layer):
    return layers.ReLU()(layers.BatchNormalization()(layer(x)))


def residual(x):
    x = normalized(x, layers.Conv2D(16, 3, padding="same", use_bias=False, name="stem"))
    y = normalized(x, layers.Conv2D(24, 1, name="inner"))
    y = normalized(y, layers.DepthwiseConv2D(3, padding="same"))
    x = layers.Add()([x, layers.BatchNormalization()(layers.Conv2D(16, 1, name="branch")(y))])
    return layers.Dense(4, activation="softmax", name="classes")(layers.GlobalAveragePooling2D()(x))


def assert_same_outputs(one, other, tolerance=1e-4):
    x = inputs_for(one)
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), one(x), other(x)
    )


def kinds(model):
    return [type(layer).__name__ for layer in model.layers if not isinstance(layer, layers.InputLayer)]


def run_file(content, *inputs):
    """Run a LiteRT file by its signature, one example at a time, with nothing of tfspeed's."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content)
    names, run = [d["name"] for d in interpreter.get_input_details()], interpreter.get_signature_runner()
    rows = [run(**{n: a[None] for n, a in zip(names, row, strict=True)}) for row in zip(*inputs, strict=True)]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

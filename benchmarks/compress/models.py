"""The models that the compression benchmarks start from. Each is trained once, and kept in a cache folder."""

import os
import sys
from pathlib import Path

import keras
import numpy as np
import platformdirs
from keras import layers

from benchmarks import fashion_mnist

FOLDER = Path(os.environ.get("TFSPEED_BENCHMARK_MODELS") or platformdirs.user_cache_dir("tfspeed-benchmarks"))
EPOCHS = 4
BATCH = 128


def data():
    """(x, y) for training and held out, with pixels in 0..1."""
    return tuple((x[..., None].astype(np.float32) / 255, y.astype(np.int32)) for x, y in fashion_mnist.load())


def normalized(x, convolution, activation="relu"):
    x = layers.BatchNormalization(momentum=0.9)(convolution(x))
    return layers.Activation(activation)(x) if activation else x


def cnn(x):
    for width in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
    return layers.Dropout(0.25)(layers.Dense(128, activation="relu")(layers.Flatten()(x)))


def mobilenet(x):
    x = normalized(x, layers.Conv2D(32, 3, 2, "same", use_bias=False))
    for width, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        x = normalized(x, layers.DepthwiseConv2D(3, stride, "same", use_bias=False))
        x = normalized(x, layers.Conv2D(width, 1, use_bias=False))
    return layers.GlobalAveragePooling2D()(x)


def resnet(x):
    x = normalized(x, layers.Conv2D(24, 3, 2, "same", use_bias=False))
    for width, stride in ((24, 1), (48, 2), (96, 2)):
        y = normalized(x, layers.Conv2D(width, 3, stride, "same", use_bias=False))
        y = normalized(y, layers.Conv2D(width, 3, 1, "same", use_bias=False), None)
        if stride > 1:
            x = normalized(x, layers.Conv2D(width, 1, stride, use_bias=False), None)
        x = layers.Activation("relu")(layers.Add()([x, y]))
    return layers.GlobalAveragePooling2D()(x)


BODIES = {"cnn": cnn, "mobilenet": mobilenet, "resnet": resnet}


def trained(name):
    path = FOLDER / f"{name}.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        (x, y), held_out = data()
        image = keras.Input((28, 28, 1))
        model = keras.Model(image, layers.Dense(10, activation="softmax")(BODIES[name](image)), name=name)
        rate = keras.optimizers.schedules.CosineDecay(3e-3, EPOCHS * len(x) // BATCH)
        model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(x, y, batch_size=BATCH, epochs=EPOCHS, verbose=0)
        print(f"trained {name}: {model.evaluate(*held_out, verbose=0)[1]:.2%} correct", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{path.name}")  # Keras insists on the ending
        model.save(partial)
        partial.replace(path)
    return keras.saving.load_model(path)


def uneven(spread=300):
    """The trained MobileNet, with the ranges of two layers' channels spread out by up to this factor.

    The depthwise kernels after them undo it, so in float it is the same function. One int8 range for each
    tensor then loses the quiet channels, which is how int8 damages MobileNetV2 and EfficientNet.
    """
    model, rng = trained("mobilenet"), np.random.default_rng(0)
    places = [n for n, layer in enumerate(model.layers) if isinstance(layer, layers.DepthwiseConv2D)]
    for place in places[1:3]:
        norm, depthwise = model.layers[place - 2], model.layers[place]
        gains = (spread ** rng.uniform(-0.5, 0.5, norm.gamma.shape)).astype(np.float32)
        norm.gamma.assign(norm.gamma * gains)
        norm.beta.assign(norm.beta * gains)
        depthwise.kernel.assign(depthwise.kernel / gains[:, None])
    return model

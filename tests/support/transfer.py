"""Small transfer-learning jobs, which are run as written and then with their frozen layers kept."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfspeed.experiment import policy
from tfspeed.report.outputs import Outputs
from tfspeed.session.frozen_layers import FrozenLayers
from tfspeed.session.session import Session
from tfspeed.session.step_optimizer import StepOptimizer
from tfspeed.settings import Settings

# Images as wide as a batch is long, so that a wrong axis keeps its shape, and a short last batch.
BATCH, SIDE, COUNT = 4, 4, 10
X = np.random.default_rng(0).integers(256, size=(COUNT, SIDE, SIDE, 3)).astype("float32")
Y = np.arange(COUNT) % 2


def backbone(*more):
    stack = [layers.Conv2D(BATCH, 3, padding="same"), layers.BatchNormalization(), layers.ReLU(), *more]
    base = keras.Sequential([keras.Input((SIDE, SIDE, 3)), *stack, layers.GlobalAveragePooling2D()])
    base.trainable = False
    return base


def compiled(model, loss="sparse_categorical_crossentropy", **options):
    model.compile(keras.optimizers.SGD(0.3), loss, **options)
    return model


def classifier(*first, base=None, **options):
    """The model of Keras's guide to transfer learning."""
    x = image = keras.Input((SIDE, SIDE, 3))
    for layer in first:
        x = layer(x)
    x = (base or backbone())(x / 127.5 - 1, training=False)
    return compiled(keras.Model(image, layers.Dense(2, "softmax")(layers.Dropout(0.2)(x))), **options)


def fit(model, *data, epochs=3, **arguments):
    """Return all the numbers of a training."""
    if not data:
        data, arguments = (X, Y), {"batch_size": BATCH, **arguments}
    elif not isinstance(data[0], np.ndarray | dict | list):
        arguments = {"shuffle": False, **arguments}
    history = model.fit(*data, epochs=epochs, verbose=0, **arguments).history
    return [history, [np.asarray(variable.value, "float32") for variable in model.variables]]


def compared(job, tolerance=2e-5, **settings):
    """Check that the job returns the same numbers both ways, and return the report's rows."""
    keras.utils.set_random_seed(1)
    expected = keras.tree.flatten(job())
    keras.utils.set_random_seed(1)
    participants = [StepOptimizer(Settings(skip=frozenset({"xla", "steps-per-execution"})))]
    participants += [FrozenLayers(Settings(**settings))]
    with (
        policy.using(policy.Policy(weighs_cost=False)),
        Session(participants, Outputs(quiet=True)) as session,
    ):
        found = keras.tree.flatten(job())
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    return [decision for decision in session.report.decisions if decision.rewrite == "frozen-layers"]


def runs(decision):
    """Return for how many examples the frozen layers ran, in training and then in validation."""
    return [int(clause.split()[0]) for clause in decision.reason.split("ran for ")[1:]]


def write_images(folder):
    """Write the images as PNG files in a folder for each class, and return their names."""
    names = [str(folder / str(label) / f"{number}.png") for number, label in enumerate(Y)]
    for name, image in zip(names, X, strict=True):
        tf.io.write_file(name, tf.io.encode_png(image.astype("uint8")))
    return names


def load(name, label):
    return tf.image.resize(tf.io.decode_png(tf.io.read_file(name), 3), [SIDE, SIDE]), label

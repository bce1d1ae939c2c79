"""Steps that call Keras's own traces directly give what Keras gives."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfspeed.adapters.calls import ModelCall
from tfspeed.internals import elements
from tfspeed.internals.keras.direct_calls import DirectCalls
from tfspeed.internals.patches import patched
from tfspeed.report.record import Report
from tfspeed.session.step_optimizer import StepOptimizer
from tfspeed.settings import Settings

# Not in the order of their names, and of one shape, so that a mix-up would raise no error.
COLUMNS = dict(zip("zam", np.random.default_rng(0).random((3, 91, 2), "float32"), strict=True))
TARGETS = COLUMNS["z"][:, :1]


def observed(call, verbose):
    """Train, evaluate and predict with a step that draws from a seed. Return all that the script sees."""
    seen = []

    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            seen.append(tuple(x["z"].shape))
            mixed = x["z"] + 2 * x["a"] + 3 * x["m"]
            return self.dense(mixed + tf.random.normal(tf.shape(mixed), seed=1))

    def note(*_, **__):
        seen.append([type(each).__name__ for each in (model.test_function, model.predict_function)])

    keras.utils.set_random_seed(0)
    (model := Noisy()).compile("sgd", "mse")
    data = tf.data.Dataset.from_tensor_slices((COLUMNS, TARGETS)).batch(2)
    # Keras finds the end of this one by reading on.
    unknown = data.filter(lambda *_: True)
    watcher = keras.callbacks.LambdaCallback(
        on_test_batch_end=lambda batch, logs: (seen.append((batch, logs)), note()), on_predict_batch_end=note
    )
    history = call("fit", model, x=data, validation_data=unknown, epochs=2, shuffle=False, verbose=verbose)
    loss = call("evaluate", model, x=data, callbacks=[watcher], verbose=verbose)
    predicted = call("predict", model, x=unknown.repeat(3), callbacks=[watcher], verbose=verbose)
    note()
    return history.history, loss, predicted, model.get_weights(), seen


def test_fit_evaluate_and_predict_give_the_same_bits_and_the_same_calls(capsys):
    participant = StepOptimizer(Settings.checked(600, skip=["xla", "steps-per-execution"]))

    def as_written(method, model, **arguments):
        return getattr(model, method)(**arguments)

    def directly(method, model, **arguments):
        call = ModelCall(method, model, arguments)
        return participant.around_model_call(call, lambda made: as_written(method, model, **made.arguments))

    def printed():
        return [
            line.split(" - ")[:1] + line.split(" - ")[3:] for line in capsys.readouterr().out.splitlines()
        ]

    expected, lines = observed(as_written, 2), printed()
    np.testing.assert_equal(observed(directly, 2), expected)
    assert printed() == lines
    [decision] = participant.contribute(Report()).decisions
    assert (decision.rewrite, decision.outcome) == ("direct-steps", "kept")


@pytest.mark.parametrize(
    "other",
    [
        lambda one, two: {"b": one, "c": two},
        lambda one, two: {"a": one, "b": tf.cast(two, tf.int32)},
        lambda one, two: {"a": one, "b": tf.RaggedTensor.from_tensor(two[None])},
        lambda one, two: {"b": two, "a": one},
    ],
)
def test_another_kind_of_argument_gets_its_own_trace(other):
    def describe(given):
        return {name: tf.reduce_sum(value) for name, value in given.items()}

    function = tf.function(describe, autograph=False, reduce_retracing=True)
    calls = DirectCalls(function, function.get_concrete_function, by_shape=True)
    one, two = tf.constant([1.0]), tf.constant([2.0])
    for _ in range(8):
        calls({"a": one, "b": one})  # It must not learn from these which tensor goes where.
    for given in [{"a": one, "b": two}] * 3 + [other(one, two)] * 2:
        assert str(sorted(calls(given).items())) == str(sorted(describe(given).items()))
    assert calls.count >= 2


@pytest.mark.parametrize(
    "element",
    [
        ({"z": 1, "a": (2.0, {"y": [3], "b": "four"})}, (), 5),
        (collections.OrderedDict(z=1, a=2), 3),
        (collections.namedtuple("Pair", "z a")(1, 2), None),
        ({2: 1, 1: 2}, 3),
        (1, tf.RaggedTensorSpec, 2),
    ],
)
def test_an_element_is_nested_as_tensorflow_nests_it(element):
    def made(part):
        return tf.ragged.constant([[1], []]) if part is tf.RaggedTensorSpec else part

    dataset = tf.data.Dataset.from_tensors(tuple(map(made, element)))
    with patched(*elements.patches()):
        ours = repr(next(iter(dataset)))
    assert ours == repr(next(iter(dataset)))

"""On any CPU: TensorFlow has kernels for both types, though slow ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.training import classifier, fit_by, table

from tfspeed.plan.settings import Plan, StepSettings
from tfspeed.refusal import Refusal
from tfspeed.training.step import checks, precision

X, Y = table(64)


@pytest.fixture(autouse=True)
def any_hardware(monkeypatch):
    monkeypatch.setattr(precision, "why_not", lambda *_: None)


class Spy(keras.layers.Dense):
    def call(self, inputs):
        self.last_dtype = (outputs := super().call(inputs)).dtype.name
        return outputs


class Scaled(keras.layers.Rescaling):
    def call(self, inputs):
        self.last_dtype = inputs.dtype.name
        return super().call(inputs)


def sequential(stem, first, second, head):
    return keras.Sequential([stem, keras.Sequential([first, second]), head, keras.layers.Softmax()])


def functional(stem, first, second, head):
    hidden = first(stem(inputs := keras.Input((5,))))
    return keras.Model(inputs, keras.layers.Softmax()(head(hidden + second(hidden))))


class Subclassed(keras.Model):
    def __init__(self, *layers):
        super().__init__()
        self.stem, self.first, self.second, self.head = layers

    def call(self, inputs):
        # As written for float32: TensorFlow's own addition does not promote types.
        return tf.nn.softmax(self.head(self.second(tf.add(self.first(self.stem(inputs)), inputs))))


@pytest.mark.parametrize(
    ("build", "dtype"), [(sequential, "bfloat16"), (functional, "float16"), (Subclassed, "bfloat16")]
)
def test_only_the_inner_layers_change_and_only_in_training(build, dtype):
    def made():
        keras.utils.set_random_seed(0)
        layers = Scaled(0.5), Spy(5, "relu"), Spy(5, "relu"), Spy(3)
        model = build(*layers)
        model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
        return model, layers

    plain, _ = made()
    plain.fit(X, Y, batch_size=8, verbose=0)
    model, layers = made()
    optimizer = model.optimizer
    fit_by(model, X, Y, plan=Plan(step=StepSettings(precision=dtype)), batch_size=8)
    assert [layer.last_dtype for layer in layers] == ["float32", dtype, dtype, "float32"]
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.01)
    assert model.optimizer is optimizer
    assert int(optimizer.iterations) == 8
    model(X)
    assert {layer.last_dtype for layer in layers} == {"float32"} == {keras.config.dtype_policy().name}


def test_checkpoints_and_exports_are_those_of_a_float32_model(tmp_path):
    model, saver = classifier("adam"), keras.callbacks.ModelCheckpoint(tmp_path / "during.keras")
    fit_by(model, X, Y, plan=Plan(step=StepSettings(precision="float16")), callbacks=[saver])
    loaded = keras.saving.load_model(tmp_path / "during.keras")
    assert {layer.dtype_policy.name for layer in loaded.layers} == {"float32"}
    assert type(loaded.optimizer) is keras.optimizers.Adam
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(exported.serve(X), loaded(X), atol=1e-6)


@pytest.mark.parametrize("scales", [True, False])
def test_float16_is_refused_for_a_step_that_does_not_scale_its_loss(scales):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(data[0]) ** 2)
                scaled = self.optimizer.scale_loss(loss) if scales else loss
            self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
            return {"own_loss": loss}

    keras.utils.set_random_seed(0)
    model, declined = Own([keras.Input((5,)), keras.layers.Dense(4), keras.layers.Dense(1)]), []
    model.compile(keras.optimizers.SGD(0.05))
    history = fit_by(
        model,
        X,
        Y,
        plan=Plan(step=StepSettings(precision="float16")),
        declined=declined,
        batch_size=8,
        epochs=4,
    )
    assert [decision.code for decision in declined] == ([] if scales else ["would-stall"])
    assert history["own_loss"][-1] < history["own_loss"][0] / 2


@pytest.mark.parametrize(("loss", "factor"), [(1.2, 1), (1, 1e-4), (np.nan, 1), (1, np.nan)])
def test_another_loss_or_size_of_update_is_rejected(loss, factor):
    written = checks.StepResult([1.0], np.ones(4))
    checks.require_alike(checks.StepResult([1.01], np.ones(4) * 0.9), written, checks.HALF_PRECISION)
    with pytest.raises(Refusal):
        checks.require_alike(checks.StepResult([loss], np.ones(4) * factor), written, checks.HALF_PRECISION)

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support.keras_models import chain

import tfspeed

X = np.random.default_rng(0).normal(size=(48, 8)).astype("float32")
Y = 3 * X[:, :1]


def compiled(**options):
    model = chain(layers.Dense(16, name="first"), layers.Dense(1, name="last"), shape=(8,))
    model.compile(keras.optimizers.Adam(0.02, **options.pop("adam", {})), "mse", **options)
    return model


def zeros(model, name):
    return float(np.mean(model.get_layer(name).kernel.numpy() == 0))


def test_zeros_rise_to_the_target_while_the_model_learns():
    model, seen = compiled(), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(zeros(model, "first")))
    pruning = tfspeed.GradualPruning(0.75, begin_step=7, skip=["last"])
    history = model.fit(X, Y, batch_size=8, epochs=12, shuffle=False, callbacks=[pruning, watch], verbose=0)
    assert seen == sorted(seen)
    assert (seen[0], seen[-3:], zeros(model, "last")) == (0, [0.75] * 3, 0)
    assert 0 < seen[1] < 0.5
    assert history.history["loss"][-1] < 0.05 * history.history["loss"][0]


def test_zeros_outlast_averaged_weights_several_steps_a_call_and_a_second_fit():
    model, pruning = compiled(adam={"use_ema": True}, steps_per_execution=3), tfspeed.GradualPruning(0.5)
    for _ in range(2):
        model.fit(X, Y, batch_size=8, epochs=2, callbacks=[pruning], verbose=0)
        assert zeros(model, "first") == zeros(model, "last") == 0.5


def test_a_fit_of_unknown_length_needs_an_end_and_a_short_one_warns():
    model, unknown = compiled(), tf.data.Dataset.from_tensors((X, Y)).filter(lambda x, y: True)
    with pytest.raises(ValueError, match="end_step"):
        model.fit(unknown, callbacks=[tfspeed.GradualPruning(0.5)], verbose=0, shuffle=False)
    with pytest.warns(UserWarning, match="before step 100"):
        model.fit(X, Y, callbacks=[tfspeed.GradualPruning(0.5, end_step=100)], verbose=0)


def test_a_percentage_is_not_taken_for_a_share():
    with pytest.raises(ValueError, match="below 1"):
        tfspeed.GradualPruning(75)


def test_restored_weights_are_not_pruned_unseen():
    model, kept = chain(layers.Dense(8), shape=(8,)), []
    model.compile("sgd", "mse")
    restoring = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: kept.extend(model.get_weights()),
        on_train_end=lambda _: model.set_weights(kept),
    )
    x = np.ones((8, 8), "float32")
    with pytest.warns(UserWarning, match="have been restored"):
        model.fit(x, x, batch_size=2, epochs=2, callbacks=[restoring, tfspeed.GradualPruning(0.5)], verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], kept[0])

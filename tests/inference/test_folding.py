import keras
import numpy as np
import pytest
from keras import layers
from support.keras_models import assert_same_outputs, chain, kinds, of_image, randomized, residual

import tfspeed


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv2D(3, 3, use_bias=False),
        lambda: layers.Conv2D(6, 3, groups=3),
        lambda: layers.Conv2DTranspose(3, 3),
        lambda: layers.DepthwiseConv2D(3, depth_multiplier=2),
        lambda: layers.SeparableConv2D(3, 3, depth_multiplier=2, use_bias=False),
        lambda: layers.Dense(3, kernel_constraint="non_neg"),
    ],
)
def test_each_kind_of_kernel_takes_the_norm_in(make):
    model = chain(make(), layers.BatchNormalization())
    folded = tfspeed.fold_batch_norm(model)
    assert kinds(folded) == kinds(model)[:1]
    assert_same_outputs(model, folded)


def test_a_norm_without_scale_or_centre_folds():
    model = chain(layers.Dense(3), layers.BatchNormalization(scale=False, center=False, epsilon=0.5))
    folded = tfspeed.fold_batch_norm(model)
    assert kinds(folded) == ["Dense"]
    assert_same_outputs(model, folded)


def also_read_elsewhere(x):
    x = layers.Dense(3)(x)
    return layers.BatchNormalization()(x) + x


def shared(x):
    dense = layers.Dense(3)
    return dense(layers.BatchNormalization()(dense(x)))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: layers.BatchNormalization()(layers.Dense(3, activation="relu")(x)),
        lambda x: layers.BatchNormalization(axis=1)(layers.Dense(6)(x)),
        lambda x: layers.BatchNormalization()(layers.Dense(3)(x), training=True),
        also_read_elsewhere,
        shared,
    ],
)
def test_a_norm_that_would_change_the_result_stays(body):
    model = of_image(body)
    folded = tfspeed.fold_batch_norm(model)
    assert "BatchNormalization" in kinds(folded)
    assert_same_outputs(model, folded)


def test_a_nested_base_is_opened_and_the_original_is_untouched():
    norm = layers.Normalization()
    model = chain(norm, layers.Lambda(lambda x: 2 * x), of_image(residual), layers.Dense(2, keras.ops.sin))
    norm.adapt(np.random.default_rng(0).normal(3, 2, (8, 6, 6, 3)))
    before = model.get_weights()
    folded = tfspeed.fold_batch_norm(model)
    assert "BatchNormalization" not in kinds(folded)
    assert_same_outputs(model, folded)
    folded.set_weights([0 * array for array in folded.get_weights()])
    assert all(map(np.array_equal, before, model.get_weights()))


def test_inputs_and_outputs_keep_their_names_and_nesting():
    a, b = keras.Input((3,), name="a"), keras.Input((2,), name="b")
    first = layers.BatchNormalization(name="first")(layers.Dense(2)(a))
    model = randomized(keras.Model({"b": b, "a": a}, [layers.Dense(1, name="second")(first * b), first]))
    folded = tfspeed.fold_batch_norm(model)
    assert folded.output_names == ["second", "first"]
    x = {"a": np.ones((1, 3), "float32"), "b": np.float32([[1, 2]])}
    np.testing.assert_allclose(folded(x)[0], model(x)[0], atol=1e-5)


def test_a_subclassed_model_gets_a_reason():
    class Own(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(ValueError, match="Functional model"):
        tfspeed.fold_batch_norm(Own())


def test_a_base_that_is_held_in_inference_mode_stays_so():
    base = keras.Sequential([keras.Input((6, 6, 3)), layers.Conv2D(4, 1), layers.Dropout(0.5)])
    model = of_image(lambda x: base(x, training=False))
    x = np.ones((2, 6, 6, 3), "float32")
    np.testing.assert_allclose(tfspeed.fold_batch_norm(model)(x, training=True), model(x, training=True))

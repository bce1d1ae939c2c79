from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers
from support.keras_models import assert_same_outputs, chain, inputs_for, of_image, residual

import tfspeed
from tfspeed.inference.search.channel_ranking import masks_by_cost
from tfspeed.inference.surgery.channels import kept_channels, makes_channels, narrowed
from tfspeed.inference.surgery.network import build, kernel_of, read
from tfspeed.inference.surgery.refitting import refitted


def with_pruned_channels_unread(model, keep):
    """The oracle: the whole model, in which no kernel reads a channel that pruning removes."""
    network = read(model)
    masks = kept_channels(network, keep)

    def unread(call):
        if not makes_channels(call):
            return call
        kernel, weights = kernel_of(call.operation), call.arrays()
        rows = np.repeat(masks[call.inputs[0]], getattr(call.operation, "depth_multiplier", 1))
        np.moveaxis(weights[kernel.name], kernel.reads, 0)[~rows] = 0
        return replace(call, weights=weights)

    return build(network.with_calls(map(unread, network.calls)))


def flattened(x):
    return layers.Dense(2)(layers.Dense(8, "tanh")(layers.Flatten()(layers.Conv2D(6, 3)(x))))


def excited(x):
    x = layers.Conv2D(8, 1, activation="swish")(x)
    gate = layers.Reshape((1, 1, 8))(layers.GlobalAveragePooling2D()(x))
    gate = layers.Conv2D(8, 1, activation="sigmoid")(layers.Conv2D(4, 1)(gate))
    return layers.Conv2D(2, 1)(x * (gate + 3.0))


def u_shaped(x):
    skip = layers.PReLU(shared_axes=[1, 2])(layers.SeparableConv2D(8, 3, padding="same")(x))
    low = layers.SeparableConv2D(6, 1, depth_multiplier=2)(layers.MaxPooling2D()(skip))
    joined = layers.Concatenate()([x, layers.Conv2DTranspose(4, 2, 2)(low), skip])
    return layers.Conv2D(1, 1)(layers.DepthwiseConv2D(3, depth_multiplier=2)(joined))


def sum_of_a_concatenation(x):
    joined = layers.Concatenate()([layers.Dense(2)(x), layers.Dense(6)(x)])
    return layers.Dense(2)(joined + layers.Dense(8)(x))


@pytest.mark.parametrize("body", [residual, flattened, excited, u_shaped, sum_of_a_concatenation])
def test_removing_channels_equals_not_reading_them(body):
    model = of_image(body)
    pruned = tfspeed.prune_channels(model, keep=0.5)
    assert pruned.count_params() < 0.6 * model.count_params()
    assert_same_outputs(with_pruned_channels_unread(model, 0.5), pruned)


def widths(model):
    return {name: model.get_layer(name).kernel.shape[-1] for name in ("stem", "inner", "branch", "classes")}


def test_a_residual_sum_shrinks_as_one_and_is_skipped_as_one(tmp_path):
    model = of_image(residual)
    tfspeed.prune_channels(model).save(tmp_path / "pruned.keras")
    loaded = keras.saving.load_model(tmp_path / "pruned.keras")
    assert widths(loaded) == {"stem": 8, "inner": 12, "branch": 8, "classes": 4}
    assert widths(tfspeed.prune_channels(model, skip=["branch"])) == {**widths(model), "inner": 12}


def test_the_channels_that_do_nothing_go():
    model = chain(layers.Dense(8, "relu"), layers.Dense(2), shape=(3,))
    kernel, bias = model.layers[1].get_weights()
    kernel[[0, 3, 4, 6]] = 0
    model.layers[1].set_weights([kernel, bias])
    assert_same_outputs(model, tfspeed.prune_channels(model))


@pytest.mark.parametrize(
    "between",
    [
        lambda: layers.Activation("softmax"),
        lambda: layers.LayerNormalization(),
        lambda: layers.Lambda(lambda x: x[..., ::-1]),
        lambda: layers.Permute((2, 1)),
        lambda: layers.Reshape((16, 4)),
        lambda: layers.Conv1D(8, 1, groups=2),
    ],
)
def test_channels_that_a_layer_mixes_stay(between):
    with pytest.raises(ValueError, match="can lose channels"):
        tfspeed.prune_channels(chain(layers.Dense(8), between(), layers.Dense(2), shape=(8, 8)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep": 50}, "share of channels"), ({"skip": ["stme"]}, "no layer named 'stme'")],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tfspeed.prune_channels(of_image(residual), **options)


def test_copies_of_channels_are_found_and_made_up_for_without_training():
    model = chain(layers.Conv2D(16, 3, activation="relu"), layers.Conv2D(2, 3, 2, "same"))
    kernel, bias = model.layers[0].get_weights()
    twins = np.repeat(np.arange(8), 2)
    model.layers[0].set_weights([kernel[..., twins], bias[twins]])
    network, x = read(model), inputs_for(model, 400)
    [masks] = masks_by_cost(network, [x], [0.6], by_size=False).values()
    assert masks[network.calls[0].outputs[0]].reshape(8, 2).sum(axis=1).tolist() == [1] * 8
    cut = narrowed(network, masks)
    assert np.std(build(cut)(x) - model(x)) > 0.2 * np.std(model(x))
    assert np.std(build(refitted(network, cut, masks, [x]))(x) - model(x)) < 0.02 * np.std(model(x))

"""Tell which weights of a model are frozen. Imports no framework but Keras."""

from collections.abc import Iterator

import keras


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def layers_of(model: keras.Model) -> Iterator[keras.Layer]:
    """Yield the layers whose own weights the script has frozen. Other layers may have none to train."""
    for layer in model._flatten_layers():
        weights = _own_weights(layer)
        is_frozen = not layer.trainable or bool(layer._trainable_variables)
        if is_frozen and weights and not any(weight.trainable for weight in weights):
            yield layer


def of(model: keras.Model) -> list[keras.Variable]:
    """Return the weights of the layers that have none to train."""
    owned = map(_own_weights, model._flatten_layers())
    fixed = (w for weights in owned if not any(each.trainable for each in weights) for w in weights)
    return [weight for weight in fixed if weight.dtype != "string"]


def seeds_of(model: keras.Model) -> list[keras.Variable]:
    """Return the variables from which the model's random layers draw."""
    return [generator.state for layer in model._flatten_layers() for generator in layer._seed_generators]

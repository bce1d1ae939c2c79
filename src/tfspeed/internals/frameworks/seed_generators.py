"""Find the generators from which a Keras layer draws, on any backend."""

from typing import Any


def held_by(layer: Any) -> list[Any]:
    """Return the layer's attributes, and the generators that it makes for tf.data on JAX and PyTorch."""
    return [*vars(layer).values(), *getattr(layer, "_backend_generators", {}).values()]


def of_keras_2(layer: Any) -> tuple[int, Any] | None:
    """Return the seed that a layer of Keras 2 was given, and the handle of its generator's state."""
    source = getattr(layer, "_random_generator", None)
    generator, seed = getattr(source, "_generator", None), getattr(source, "_seed", None)
    return None if generator is None or seed is None else (seed, generator.state.handle)

"""Find the generators from which a Keras layer draws, on any backend."""

from typing import Any


def held_by(layer: Any) -> list[Any]:
    """Return the layer's attributes, and the generators that it makes for tf.data on JAX and PyTorch."""
    return [*vars(layer).values(), *getattr(layer, "_backend_generators", {}).values()]

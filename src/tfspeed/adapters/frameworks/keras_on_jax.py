"""The adapter of Keras 3 on JAX."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tfspeed.adapters.frameworks.keras_3 import Keras3, Rewind


class KerasOnJax(Keras3):
    GRADIENT_NAMES = ("grad", "value_and_grad")

    def cure_for_eager_step(self, model: Any) -> str | None:
        if model.run_eagerly:
            return "Remove run_eagerly=True from compile()."
        # Keras itself turns `jit` off for a model with a layer that does not support it.
        if not model.jit_compile and all(layer.supports_jit for layer in (model, *model.layers)):
            return "Remove jit_compile=False from compile()."
        return None

    @contextlib.contextmanager
    def preserved(self, model: Any, borrowed: bool) -> Iterator[Rewind]:
        from tfspeed.adapters import state

        with state.preserved(model, borrowed) as snapshot:
            yield snapshot.rewind

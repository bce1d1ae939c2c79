"""The adapter of Keras 3 on TensorFlow."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tfspeed.adapters.frameworks.keras_3 import Keras3, Rewind


class KerasOnTensorFlow(Keras3):
    RUNS_ON_TENSORFLOW = True
    GRADIENT_NAMES = ("GradientTape",)

    def cure_for_eager_step(self, model: Any) -> str | None:
        if model.run_eagerly:
            return "Remove run_eagerly=True from compile()."
        if sys.modules["tensorflow"].config.functions_run_eagerly():
            return "Remove tf.config.run_functions_eagerly(True)."
        return None

    @contextlib.contextmanager
    def preserved(self, model: Any, borrowed: bool) -> Iterator[Rewind]:
        from tfspeed.adapters import state

        with state.preserved(model, borrowed) as snapshot:
            yield snapshot.rewind

"""What tfspeed needs of a Keras model, as it works on any backend. Each framework's adapter refines it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from tfspeed.refusal import Refusal

Rewind = Callable[[], None]


class Keras3:
    LIBRARY: ClassVar[str] = "keras"
    # Then TensorFlow's profiler sees the step's ops, and every call reads its data through tf.data.
    RUNS_ON_TENSORFLOW: ClassVar[bool] = False
    # The names by which a hand-written `train_step` takes gradients.
    GRADIENT_NAMES: ClassVar[tuple[str, ...]] = ()

    @property
    def keras(self) -> Any:
        return sys.modules[self.LIBRARY]

    def strategy(self, model: Any) -> Any:
        """Return the model's `tf.distribute` strategy, if its framework has those."""
        return model.distribute_strategy if self.RUNS_ON_TENSORFLOW else None

    def cure_for_eager_step(self, model: Any) -> str | None:
        """Return how to have the step compiled, if the script has turned that off."""
        return None

    def callback_class(self, hooks: type) -> type:
        """Return a subclass of `hooks` that this Keras accepts as a callback."""
        return _with_base(hooks, self.keras.callbacks.Callback)

    def readable(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of a `fit` with its data in a form that `adapters.inputs` knows."""
        return dict(arguments)

    def fit_until_stopped(self, model: Any, batches: Any, callback: Any) -> None:
        # Not `model.fit`, which a subclass may have given other arguments.
        self.keras.Model.fit(model, batches, callbacks=[callback], shuffle=False, verbose=0)

    def stop_evaluating(self, model: Any) -> None:
        model.stop_evaluating = True

    def preserved(self, model: Any, borrowed: bool) -> contextlib.AbstractContextManager[Rewind]:
        """Open a block in which the model may be trained, with a function that puts its weights back.

        A model that is `borrowed` from a program that goes on is left as it was, or Refusal is raised.
        """
        raise Refusal("side-effects", f"Keras runs on {self.keras.backend.backend()}")


@functools.cache
def _with_base(hooks: type, base: type) -> type:
    return type(hooks.__name__, (hooks, base), {"__module__": hooks.__module__})

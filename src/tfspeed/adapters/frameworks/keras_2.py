"""The adapter of Keras 2, which is the package `tf_keras`."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tfspeed.adapters.frameworks.keras_3 import Rewind
from tfspeed.adapters.frameworks.keras_on_tensorflow import KerasOnTensorFlow
from tfspeed.internals.frameworks import keras_2
from tfspeed.refusal import Refusal

_ENDLESS = 1 << 30  # Keras 2 takes no endless dataset without a number of steps.


class Keras2(KerasOnTensorFlow):
    LIBRARY = "tf_keras"

    def readable(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        loaders = (name for name, data in arguments.items() if isinstance(data, self.keras.utils.Sequence))
        return {**arguments, **{name: _as_py_dataset(arguments[name]) for name in loaders}}

    def fit_until_stopped(self, model: Any, batches: Any, callback: Any) -> None:
        def is_news(record: logging.LogRecord) -> bool:
            return not str(record.msg).startswith(("Your input ran out of data", "Callback method"))

        logger = logging.getLogger("tensorflow")
        logger.addFilter(is_news)
        try:
            self.keras.Model.fit(model, batches, steps_per_epoch=_ENDLESS, callbacks=[callback], verbose=0)
        finally:
            logger.removeFilter(is_news)

    def stop_evaluating(self, model: Any) -> None:
        keras_2.stop_evaluating(model)

    @contextlib.contextmanager
    def preserved(self, model: Any, borrowed: bool) -> Iterator[Rewind]:
        if borrowed:
            raise Refusal("side-effects", "trial steps of a Keras 2 model cannot be undone")
        from tfspeed.adapters import state, train_function

        snapshot = state.Snapshot()

        def rewind() -> None:
            snapshot.note(model.variables if model.built else ())
            snapshot.rewind()

        # A function that was traced for the job's clock would charge it with the waits of these steps.
        with train_function.set_aside(model):
            yield rewind


def _as_py_dataset(sequence: Any) -> Any:
    import keras

    class SequenceView(keras.utils.PyDataset):
        def __len__(self) -> int:
            return len(sequence)

        def __getitem__(self, index: int) -> Any:
            return sequence[index]

    view: Any = SequenceView()
    view.__dict__.update(__getitem__=sequence.__getitem__)  # by which a report finds the loader's line
    return view

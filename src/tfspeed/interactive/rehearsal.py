"""Run a cell in a kernel that goes on, and then take back what it did, as far as that can be done."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tfspeed.diagnosis.live_objects import instances
from tfspeed.experiment import remembered
from tfspeed.failures import Guard


@contextlib.contextmanager
def taken_back(names: dict[str, Any]) -> Iterator[None]:
    """Restore these names, all variables, Keras's callbacks, the random streams and files after the block."""
    with contextlib.ExitStack() as undo:
        if "tensorflow" in sys.modules:
            undo.enter_context(_tensorflow_kept())
        if "keras" in sys.modules:
            undo.enter_context(_keras_kept())
        undo.callback(_restorer(names))
        if sys.platform != "win32":
            from tfspeed.session.sandbox import kept_files, mirror_entry

            decisions = kept_files.KeptFolder.of(remembered.folder(), replaces=True)
            undo.enter_context(mirror_entry.for_a_while((*kept_files.downloads(), decisions)))
        yield


def _restorer(table: dict[str, Any]) -> Callable[[], None]:
    saved = dict(table)

    def restore() -> None:
        for name in table.keys() - saved.keys():
            del table[name]
        table.update(saved)

    return restore


@contextlib.contextmanager
def _tensorflow_kept() -> Iterator[None]:
    """A variable that the block makes gets its first value again, since an older optimizer may hold it."""
    import tensorflow as tf

    from tfspeed.adapters.state import Snapshot, random_state_kept

    snapshot = Snapshot()
    # The variables of a trace have no value yet, so their initializers are kept in its place.
    traced: list[tuple[tf.Variable, Any]] = []

    def create(create_next: Callable[..., tf.Variable], **given: Any) -> tf.Variable:
        variable = create_next(**given)
        if tf.executing_eagerly():
            snapshot.note([variable])
        else:
            first = given.get("initial_value")
            traced.append((variable, tf.get_static_value(first) if tf.is_symbolic_tensor(first) else first))
        return variable

    # A distributed variable has no handle of its own, and its parts are found too.
    handles = ((each, None if hasattr(each, "values") else each.handle) for each in instances(tf.Variable))
    snapshot.note(
        each for each, handle in handles if tf.is_tensor(handle) and not tf.is_symbolic_tensor(handle)
    )
    with random_state_kept():
        try:
            with tf.variable_creator_scope(create):
                yield
        finally:
            guard = Guard("resetting a variable", "One that the cell has made keeps its trained value.")
            for variable, first in traced:
                with guard:
                    if first is not None:
                        variable.assign(first() if callable(first) else first)
            snapshot.rewind()


@contextlib.contextmanager
def _keras_kept() -> Iterator[None]:
    import keras

    # A checkpoint must not remember a best score whose file has been thrown away.
    restorers = [_restorer(vars(callback)) for callback in instances(keras.callbacks.Callback)]
    others = [] if keras.backend.backend() == "tensorflow" else instances(keras.Variable)
    values = [(variable, keras.ops.copy(variable.value)) for variable in others]
    try:
        yield
    finally:
        for variable, value in values:
            variable.assign(value)
        for restore in restorers:
            restore()

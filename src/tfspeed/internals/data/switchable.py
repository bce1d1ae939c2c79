"""Let an iterator change over to another dataset, even after a compiled function has captured it."""

from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from tfspeed.internals.data import datasets, iterator_states, iterators
from tfspeed.internals.frames import without_our_frames

# No pipeline that gave an element after them has failed this often in a row.
_MOST_ERRORS_IN_A_ROW = 100_000


class Listener(Protocol):
    """Hears of what is about to happen to a `Switchable`. It is called eagerly."""

    def before_first_read(self, iterator: "Switchable", in_graph: bool) -> None:
        """Act before the first read by Python, and before a graph first gets the iterator."""

    def after_error(self, iterator: "Switchable", error: tf.errors.OpError) -> None:
        """Act on an error in a read by Python. The read is tried again if the iterator has changed over."""

    def before_reading_on(self, iterator: "Switchable") -> None:
        """Act before the read by Python that follows an error."""

    def when_tracked(self, iterator: "Switchable") -> None: ...

    def before_save(self, iterator: "Switchable") -> None: ...

    def before_restore(self, iterator: "Switchable") -> None: ...


def _counted(method: Callable[[OwnedIterator], Any]) -> Callable[["Switchable"], Any]:
    """Wrap a method that reads, so that it counts elements and errors, and tells the listener."""

    def read(self: "Switchable") -> Any:
        try:
            if self.listener is None or not tf.executing_eagerly():
                return method(self)
            if not self.used:
                self._tell("before_first_read", False)
                self.used = True
            elif self.failures and not self.ended:
                self._tell("before_reading_on")
            listener = self.listener
            try:
                element = method(self._plain)
            except tf.errors.OpError as error:
                self.ended = isinstance(error, tf.errors.OutOfRangeError)
                if not self.ended:
                    self._tell("after_error", error)
                # If the data has changed, the error may not come again.
                if self.listener is listener or self.ended or self.data_changed:
                    self.failures += 1
                    raise
            else:
                self._count, self.failures = self._count + 1, 0
                return element
            return method(self)  # The listener has changed the dataset, so the read is tried again.
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    read.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph calls it as it is.
    return read


class Switchable(OwnedIterator):
    """Replaces the class of the program's iterator, so that a listener can start another dataset in it."""

    listener: Listener | None
    used = False  # by Python or by a graph
    in_graph = False  # whether a graph may have read it
    # Of Python's own reads: how many have raised since the last element, and whether one met the end.
    failures = 0
    ended = False
    data_changed = False  # whether fast-forwarding has met an error where the first reading had an element
    _count = 0  # the elements that Python has read
    _plain: OwnedIterator  # on the same resource

    @classmethod
    def adopt(cls, iterator: OwnedIterator, listener: Listener) -> None:
        iterator.__class__ = cls
        vars(iterator).update(listener=listener)

    _next_internal = _counted(OwnedIterator._next_internal)
    get_next_as_optional = _counted(OwnedIterator.get_next_as_optional)

    @property
    def _iterator_resource(self) -> tf.Tensor:
        if not self.in_graph:
            self._tell("before_first_read", True)
            self.used = self.in_graph = True
        return iterators.resource_of(self)

    def _tell(self, event: str, *arguments: object) -> None:
        if self.listener is not None:
            with tf.init_scope():
                getattr(self.listener, event)(self, *arguments)

    def _maybe_initialize_trackable(self) -> None:
        # A Checkpoint, a Module and their lists and dicts call this on whatever they are given.
        self._tell("when_tracked")
        super()._maybe_initialize_trackable()

    def _serialize_to_tensors(self) -> Any:
        self._tell("before_save")
        return super()._serialize_to_tensors()

    def _save(self) -> Any:
        self._tell("before_save")
        return super()._save()

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        self._tell("before_restore")
        return super()._restore_from_tensors(restored_tensors)

    def _restore(self, state: Any) -> Any:
        self._tell("before_restore")
        return super()._restore(state)

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        self._tell("before_save")
        super()._copy_trackable_to_cpu(object_map)

    def elements_handed_out(self) -> int:
        """Return the position. Once a graph may have read, the dataset must be from `rebuilding.counting`."""
        resource = iterators.resource_of(self)
        return iterator_states.elements_handed_out(resource) if self.in_graph else self._count

    def require_savable(self) -> None:
        """Raise TensorFlow's own error if a stage has state that a checkpoint cannot hold."""
        self._plain._serialize_to_tensors()

    def stop(self) -> None:
        """End the threads that read ahead. The listener hears no more."""
        self.listener = None
        self.start(datasets.take(self._dataset, 0))

    def start(self, dataset: tf.data.Dataset) -> None:
        dataset, resource = dataset._apply_debug_options(), iterators.resource_of(self)
        with tf.device(resource.device):
            tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=resource)
        self._dataset = dataset

    def skip(self, elements: float, failures: int, had_errors: bool) -> None:
        """Read past so many elements, and then past so many errors.

        Unless it `had_errors` among the elements, one there takes an element's place: a file has changed.
        """
        in_a_row = 0
        while elements or failures:
            try:
                self._plain.get_next()
                elements, failures, in_a_row = max(elements - 1, 0), failures if elements else 0, 0
            except tf.errors.OutOfRangeError:
                return
            except tf.errors.OpError:
                if not elements:
                    failures -= 1
                elif not had_errors:
                    elements, self.data_changed = elements - 1, True
                if (in_a_row := in_a_row + 1) > _MOST_ERRORS_IN_A_ROW:
                    raise

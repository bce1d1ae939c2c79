"""Let an iterator change over to another dataset, even after a compiled function has captured it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from tfspeed.internals.data import datasets, iterator_states, iterators, side_tables
from tfspeed.internals.data.quick_reads import next_element
from tfspeed.internals.frames import without_our_frames
from tfspeed.internals.idle_threads import are_all_idle

# No pipeline that gave an element after them has failed this often in a row.
_MOST_ERRORS_IN_A_ROW = 100_000
_POLL_SECONDS = 0.02


class Listener(Protocol):
    """Hears of what is about to happen to a `Switchable`. It is called eagerly."""

    def before_first_read(self, iterator: "Switchable", in_graph: bool) -> None:
        """Act before the first read by Python, and before a graph first gets the iterator."""

    def before_read(self, iterator: "Switchable") -> None:
        """Note that Python, or a graph that counts, is about to read. This may be called in a trace."""

    def after_error(self, iterator: "Switchable", error: tf.errors.OpError) -> None:
        """Act on an error in a read by Python. The read is tried again if the iterator has changed over."""

    def before_reading_on(self, iterator: "Switchable") -> None:
        """Act before the read by Python that follows an error."""

    def at_the_end(self, iterator: "Switchable") -> None:
        """Act when a read by Python meets the end. It may raise an error in place of that."""

    def when_dropped(self, iterator: "Switchable") -> None:
        """Act when nothing refers to the iterator any more. This may be called anywhere."""

    def when_tracked(self, iterator: "Switchable") -> None: ...

    def before_save(self, iterator: "Switchable") -> None: ...

    def before_restore(self, iterator: "Switchable") -> None: ...


class Watcher(Protocol):
    """Follows how a `Switchable` is read, and may give it a faster dataset. It is called for each element."""

    def before_read(self, iterator: "Switchable") -> None: ...

    def after_read(self, iterator: "Switchable", count: int, element: Any, waited: float | None) -> None:
        """Note a read of so many elements. Python gives the `element`, and a graph the seconds `waited`."""

    def before_uncounted_reads(self, iterator: "Switchable") -> None:
        """Act before a graph gets the iterator, after which its position is unknown."""


def _counted(method: Callable[[OwnedIterator], Any], gives_elements: bool) -> Callable[["Switchable"], Any]:
    """Wrap a method that reads, so that it counts elements and errors, and tells the listener and watcher."""

    def read(self: "Switchable") -> Any:
        try:
            if not tf.executing_eagerly():
                return method(self)
            with self.lock:
                if (watcher := self.watcher) is not None:
                    watcher.before_read(self)
                if self.listener is not None:
                    self.listener.before_read(self)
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
                    if self.ended:
                        self._tell("at_the_end")
                    else:
                        self.has_failed = True
                        self._tell("after_error", error)
                    # If the data has changed, the error may not come again.
                    if self.listener is listener or self.ended or self.data_changed:
                        self.failures += 1
                        raise
                else:
                    self.count, self.failures = self.count + 1, 0
                    if watcher is not None:
                        watcher.after_read(self, 1, element if gives_elements else None, None)
                    return element
                # The listener has changed the dataset, so the read is tried again.
                return method(self._plain)
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    read.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph calls it as it is.
    return read


class Switchable(OwnedIterator):
    """Replaces the class of the program's iterator, so that a listener can start another dataset in it."""

    listener: Listener | None = None
    watcher: Watcher | None = None
    # A real one keeps other threads from reading while a watcher changes the dataset.
    lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    used = False  # by Python or by a graph
    in_graph = False  # whether a graph may have read it without counting
    count = 0  # the elements that Python, and graphs that count, have read
    # Of Python's own reads: how many have raised since the last element, and whether one met the end.
    failures = 0
    ended = False
    has_failed = False  # at any time
    is_taken_over = False  # by the pipeline as written
    is_tracked = False  # by something that can save it
    was_saved = False  # or restored
    data_changed = False  # whether fast-forwarding has met an error where the first reading had an element
    _dataset: tf.data.Dataset
    _plain: OwnedIterator  # on the same resource
    _is_lent = False  # to a graph that counts
    _was_in_graph = False

    @classmethod
    def adopt(cls, iterator: OwnedIterator) -> "Switchable":
        if not isinstance(iterator, cls):
            if "_plain" not in vars(iterator):
                plain = OwnedIterator.__new__(OwnedIterator)
                vars(plain).update(vars(iterator))
                vars(iterator).update(_plain=plain)
            iterator.__class__ = cls
        return iterator

    _next_internal = _counted(next_element, gives_elements=True)
    get_next_as_optional = _counted(OwnedIterator.get_next_as_optional, gives_elements=False)

    @property
    def _iterator_resource(self) -> tf.Tensor:
        if not (self.in_graph or self._is_lent):
            self._stop_counting()
        return iterators.resource_of(self)

    def __del__(self, is_over: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.listener is not None and not is_over():
            self.listener.when_dropped(self)

    def __getstate__(self) -> object:
        # A copy reads from the same resource, unseen by this object.
        if not self.in_graph:
            self._stop_counting()
        return vars(self)

    def _stop_counting(self) -> None:
        with self.lock:
            if self.watcher is not None:
                with tf.init_scope():
                    self.watcher.before_uncounted_reads(self)
            self._before_graph()
            self.in_graph = True

    def _before_graph(self) -> None:
        if not self._was_in_graph:
            self._tell("before_first_read", True)
            self.used = self._was_in_graph = True

    def _tell(self, event: str, *arguments: object) -> None:
        if self.listener is not None:
            with tf.init_scope():
                getattr(self.listener, event)(self, *arguments)

    def _maybe_initialize_trackable(self) -> None:
        # A Checkpoint, a Module and their lists and dicts call this on whatever they are given.
        self.is_tracked = True
        self._tell("when_tracked")
        super()._maybe_initialize_trackable()

    def _serialize_to_tensors(self) -> Any:
        self._note_saving("before_save")
        return super()._serialize_to_tensors()

    def _save(self) -> Any:
        self._note_saving("before_save")
        return super()._save()

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        self._note_saving("before_restore")
        return super()._restore_from_tensors(restored_tensors)

    def _restore(self, state: Any) -> Any:
        self._note_saving("before_restore")
        return super()._restore(state)

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        self._note_saving("before_save")
        super()._copy_trackable_to_cpu(object_map)

    def _note_saving(self, event: str) -> None:
        self.was_saved = True
        self._tell(event)

    def elements_handed_out(self) -> int:
        """Return the position. Once a graph may have read, the dataset must be from `rebuilding.counting`."""
        resource = iterators.resource_of(self)
        return iterator_states.elements_handed_out(resource) if self.in_graph else self.count

    def require_savable(self) -> None:
        """Raise TensorFlow's own error if a stage has state that a checkpoint cannot hold."""
        self._plain._serialize_to_tensors()

    def stop(self) -> None:
        """End the threads that read ahead. The listener hears no more."""
        self.listener = None
        kept = self._dataset
        self.start(datasets.without_elements(self.element_spec))
        self._dataset = kept

    def stop_working(self) -> None:
        """Stop a pipeline that calls no Python, without waiting for an autotuner that has missed the stop."""
        self.listener = None
        stopping = self._stop_in_background()
        try:
            while stopping.is_alive():
                # Until the iterator is empty, the thread may only be waiting for its turn to begin.
                if are_all_idle(stopping) and self._is_empty() and are_all_idle(stopping):
                    return
                stopping.join(_POLL_SECONDS)
        except BaseException:
            stopping.join()  # or it could stop what is started next
            raise
        self.stop()  # This takes no time, unless the thread has failed.

    def _stop_in_background(self) -> threading.Thread:
        twin = OwnedIterator.__new__(OwnedIterator)
        vars(twin).update(vars(self._plain))
        thread = threading.Thread(target=Switchable.adopt(twin).stop, name="tfspeed-freeing", daemon=False)
        thread.start()
        return thread

    def _is_empty(self) -> bool:
        with contextlib.suppress(tf.errors.OpError):
            return not self._plain.get_next_as_optional().has_value()
        return False

    def start(self, dataset: tf.data.Dataset) -> None:
        dataset, resource = dataset._apply_debug_options(), iterators.resource_of(self)
        with tf.device(resource.device):
            tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=resource)
        self._dataset = dataset

    def continue_with(self, other: OwnedIterator, owner: tf.data.Dataset) -> None:
        """Read on from where `other` stands, and keep `owner` alive. No graph may have captured this one."""
        # Its buffers would otherwise live as long as this object, and its end can take seconds.
        self._stop_in_background()
        side_tables.move_entries(self, other)
        self.__dict__.update(vars(other), _plain=other, _source=owner, _was_in_graph=False)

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


def dataset_read_by(iterator: object) -> tf.data.Dataset | None:
    """Return the optimized dataset that the iterator now reads, if it reads one."""
    return None if getattr(iterator, "is_taken_over", False) else getattr(iterator, "_source", None)


@dataclass
class GraphRead:
    count: int | None = None  # of the elements taken
    waited: float = 0  # seconds


@contextlib.contextmanager
def graph_reading(iterator: object) -> Iterator[GraphRead]:
    """Let a graph read the iterator as its argument. The block says how much it took."""
    read = GraphRead()
    if not isinstance(iterator, Switchable):
        yield read
        return
    if (watcher := iterator.watcher) is not None:
        watcher.before_read(iterator)
    if iterator.listener is not None:
        iterator.listener.before_read(iterator)
    iterator._before_graph()
    iterator._is_lent = True
    try:
        yield read
    finally:
        iterator._is_lent = False
        iterator.in_graph |= read.count is None
        iterator.count += read.count or 0
        if watcher is not None and read.count:
            watcher.after_read(iterator, read.count, None, read.waited)

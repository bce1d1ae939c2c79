"""Define the parts of a cut step, as either framework provides them. Imports neither."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tfspeed.experiment import policy
from tfspeed.refusal import Refusal
from tfspeed.training.frozen.batches import bytes_in, digest

_SMALL_BATCH_SHARE = 4
SINGLE_EXAMPLES = Refusal("single-examples", "in batches of one, the axis of the examples cannot be told")


class FrozenPart(abc.ABC):
    """Works out features for any number of examples, and tells when its weights have changed.

    Training, validation and a short last batch share one, so the frozen layers are compiled once.
    """

    def __init__(self, name: str, is_compiled: bool) -> None:
        self._name, self._is_compiled = name, is_compiled
        self._weights: Sequence[Any] = ()  # held, so that no other array can get the same address
        self._addresses: list[int] = []
        self._digests: list[bytes] = []
        self._work = b""
        self._full_rows, self._first_seconds, self._wasted_rows = 0, 0.0, 0
        self.seconds = 0.0  # for each example, as measured

    @abc.abstractmethod
    def weights(self, given: Sequence[Any]) -> Sequence[Any]:
        """Return the arrays that the weights hold now. `given` has them, if the framework passes them on."""

    @abc.abstractmethod
    def address(self, array: Any) -> int:
        """Return a number that another array has only if it is the same one, for as long as that is held."""

    @abc.abstractmethod
    def run(self, given: Sequence[Any], entries: Sequence[Any]) -> Sequence[Any]: ...

    def work(self, given: Sequence[Any]) -> bytes:
        """Return a name for the ops and for the present numbers in their weights."""
        weights = self.weights(given)
        addresses = list(map(self.address, weights))
        if addresses != self._addresses or not self._work:
            known = dict(zip(enumerate(self._addresses), self._digests, strict=True))
            self._digests = [
                known.get(place) or digest(bytes_in(array))
                for place, array in zip(enumerate(addresses), weights, strict=True)
            ]
            self._weights, self._addresses = weights, addresses
            self._work = digest(self._name.encode(), *self._digests)
        return self._work

    def features(self, given: Sequence[Any], entries: Sequence[Any], usual_rows: int) -> list[np.ndarray]:
        """Return the features of the examples, of which there are at most `usual_rows`."""
        rows = len(entries[0])
        if not self._is_compiled:
            return self._timed(given, entries)
        # XLA compiles for each size. A second one is used once the padding has cost as much as that does.
        size = self._full_rows = self._full_rows or usual_rows
        if 2 * rows <= size and self._wasted_rows * self.seconds > self._first_seconds:
            size = max(size // _SMALL_BATCH_SHARE, 1)
        self._wasted_rows += -rows % size
        if rows == size:
            return self._timed(given, entries)
        arrays, chosen = list(map(np.asarray, entries)), np.arange(rows + -rows % size) % rows
        made = [self._timed(given, [array[part] for array in arrays]) for part in chosen.reshape(-1, size)]
        return [np.concatenate(column)[:rows] for column in zip(*made, strict=True)]

    def _timed(self, given: Sequence[Any], entries: Sequence[Any]) -> list[np.ndarray]:
        clock = policy.current().clock
        start = clock()
        made = list(map(np.asarray, self.run(given, entries)))
        seconds = clock() - start
        if self._first_seconds:
            self.seconds = min(self.seconds or seconds, seconds / len(entries[0]))
        self._first_seconds = self._first_seconds or seconds
        return made


@dataclass(eq=False, kw_only=True)
class CutStep(abc.ABC):
    """Takes one trace's step in three parts. `state` is JAX's, and None on TensorFlow."""

    frozen: FrozenPart
    entries: Sequence[int | None]  # the position of each among the batch's parts, or None for the prelude's
    needed: frozenset[int]  # the parts that the prelude or the rest reads
    entry_bytes: Sequence[int]
    seconds: float  # that a look-up is estimated to save for each example
    refusal: Refusal  # in case that is too little

    def weights_in(self, state: Any) -> Sequence[Any]:
        return ()

    @abc.abstractmethod
    def prelude(self, state: Any, parts: Sequence[Any], rows: int) -> Sequence[Any]:
        """Return the entries that are not parts of the batch, and change nothing."""

    @abc.abstractmethod
    def rest(self, state: Any, parts: Sequence[Any], features: Sequence[np.ndarray]) -> Any:
        """Take the step, and return what Keras's function would."""


class CuttableSteps(Protocol):
    """Stands for one train or test function of Keras's."""

    is_accelerated: bool
    reads_per_call: int
    reads_groups: bool  # whether each read gives the batches of several steps

    def batches_in(self, group: Any) -> Sequence[Any]:
        """Return the batches that one read has given."""

    def state(self) -> Any:
        """Return what the next step would be given besides its batch."""

    def flatten(self, state: Any, batch: Any) -> tuple[list[Any], Hashable]:
        """Return the batch's arrays, and a value that is equal for the calls that get the same trace."""

    def cut(self, state: Any, batch: Any, room: float) -> CutStep:
        """Have Keras trace its step if it has not, and cut that with `room` bytes for each example."""

    def as_written(self, state: Any, batch: Any) -> Any: ...

    def meet_end_of_input(self) -> None: ...


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Turn a mistake of the script's into a refusal. Its own step then raises it as it would have."""
    try:
        yield
    except Exception as error:
        raise Refusal("cannot-trace", "the step cannot be traced") from error


def cut_once(known: dict[Any, CutStep | Refusal], trace: Hashable, cut: Callable[[], CutStep]) -> CutStep:
    """Return or raise what `cut` did the first time that this trace was met."""
    if trace not in known:
        try:
            known[trace] = cut()
        except Refusal as refusal:
            known[trace] = refusal.at(None)  # a copy, which keeps no frames alive
    if isinstance(found := known[trace], Refusal):
        raise found.at(None)
    return found

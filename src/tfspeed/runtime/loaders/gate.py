"""Route a search's calls of the user's Python through one gate, so that it can stop and leave no trace."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfspeed.runtime.loaders import random_streams

_LONGEST_WAIT_SECONDS = 10.0


class Gate:
    """Guards the calls of the user's Python, since an abandoned search's probes may still be reading."""

    def __init__(self) -> None:
        self.closed = False
        self._inside = 0
        self._change = threading.Condition()
        self._functions: list[Callable[..., Any]] = []
        self._saved: dict[int, tuple[random_streams.Stream, bytes]] = {}

    def protect(self, known: Iterable[random_streams.Stream]) -> None:
        with self._change:
            for stream in known:
                self._saved.setdefault(id(stream), (stream, random_streams.state_of(stream)))

    def through(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` behind the gate. Once that is closed, the result no longer holds on to it."""
        with self._change:
            self._functions.append(function)
            return functools.partial(self._call, len(self._functions) - 1)

    def iterating(self, start: Callable[[], Iterator[Any]]) -> Callable[[], Iterator[Any]]:
        """Return a function like `start`, whose iterators advance only through the gate."""
        begin, advance = self.through(start), self.through(next)
        return lambda: iter(functools.partial(advance, begin()), None)

    def _call(self, position: int, *arguments: Any) -> Any:
        with self._change:
            if self.closed:
                raise StopIteration  # TensorFlow takes this one quietly, as the end of the data.
            function, self._inside = self._functions[position], self._inside + 1
        try:
            return function(*arguments)
        finally:
            with self._change:
                self._inside -= 1
                self._change.notify_all()

    def close(self) -> bool:
        """Wait for the calls under way, and put the random streams back. Return whether any had moved."""
        with self._change:
            self.closed = True
            self._change.wait_for(lambda: not self._inside, _LONGEST_WAIT_SECONDS)
            moved = [(s, state) for s, state in self._saved.values() if random_streams.state_of(s) != state]
            self._saved, self._functions = {}, []
        for stream, state in moved:
            random_streams.set_state(stream, state)
        return bool(moved)

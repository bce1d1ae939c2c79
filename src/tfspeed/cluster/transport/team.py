"""The chief's connections to the other workers, for batches, decisions and signs of life.

Gradients do not pass here. Messages are JSON and plain bytes: nothing that arrives is unpickled or run.
"""

import contextlib
import json
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tfspeed.cluster.job import Refused, Task

_POLL_SECONDS = 0.2
_LENGTH, _MOST_HEADER_BYTES = struct.Struct("!I"), 1 << 26
# The codes on a control socket: how a worker has ended; a note of the chief's; whether the notes were read.
_DONE, _GIVEN_UP, _NOTE, _ALL_READ, _YES = b"D", b"G", b"N", b"?", b"Y"

Message = tuple[Any, Sequence[bytes]]


@dataclass
class Link:
    """The two sockets between the chief and one other worker."""

    rank: int  # of the worker at the other end
    data: socket.socket
    control: socket.socket  # read by a thread, whatever the script is doing
    ended: threading.Event = field(default_factory=threading.Event)  # and in good order
    has_read: threading.Event = field(default_factory=threading.Event)
    notes_read: int = 0


@dataclass
class Team:
    """Exchanges messages between the chief and the others. All workers must make the same calls."""

    task: Task = field(default_factory=Task)
    links: Sequence[Link] = ()
    addresses: Sequence[str] = ()
    joined_at: float = field(default_factory=time.time)  # or a little before
    phase: int = 0  # how many messages have gone from the chief to this worker, or to the first
    phase_began_after: float = field(default_factory=time.time)
    before_message: Callable[[], None] = lambda: None
    _received_at: float = field(default_factory=time.time)
    _notes: int = 0
    _control_lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def is_chief(self) -> bool:
        return self.task.rank == 0

    def broadcast(self, topic: str, value: Any = None, blobs: Sequence[bytes] = ()) -> Message:
        """Return the chief's value on every worker."""
        if not self.is_chief:
            return self.receive(topic)
        for link in self.links:
            self.send(link, topic, value, blobs)
        return value, blobs

    def receive(self, topic: str) -> Message:
        return self._receive(self.links[0], topic)

    def gather(self, topic: str, value: Any = None, blobs: Sequence[bytes] = ()) -> list[Message]:
        """Return every worker's value on the chief, by rank, and nothing on the others."""
        if self.is_chief:
            return [(value, blobs), *(self._receive(link, topic) for link in self.links)]
        self.send(self.links[0], topic, value, blobs)
        return []

    def agree(self, topic: str, value: Any) -> bool:
        """Return whether all workers have the same value."""
        value = json.loads(json.dumps(value))
        return bool(self.broadcast(topic, all(other == value for other, _ in self.gather(topic, value)))[0])

    def note(self, value: Any) -> None:
        """Send a value from any thread of the chief. The workers read it before the chief's next message."""
        with self._control_lock:
            self._notes += 1
            for link in self.links:
                self._signal(link, _NOTE + _header("note", value, ()))

    def _signal(self, link: Link, code: bytes) -> None:
        with self._control_lock, contextlib.suppress(OSError):
            link.control.sendall(code)

    def wait_for_chief(self, gives_up: Callable[[], bool] = lambda: False) -> bool:
        """Wait until the chief has sent its next message or has ended. Return whether it still runs."""
        if self.is_chief:
            return False
        with contextlib.suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self.links[0].data, selectors.EVENT_READ)
            while not selector.select(0):
                if gives_up():
                    return True
                selector.select(_POLL_SECONDS)
            if self.links[0].data.recv(1, socket.MSG_PEEK):
                return True
        self.links[0].ended.wait()  # If it died, `watch` ends this process first.
        return False

    def send(self, link: Link, topic: str, value: Any, blobs: Sequence[bytes] = ()) -> None:
        self.before_message()
        if link.notes_read < (notes := self._notes):
            link.has_read.clear()
            self._signal(link, _ALL_READ)
            while not (link.ended.is_set() or link.has_read.wait(_POLL_SECONDS)):
                pass
            link.notes_read = notes
        try:
            write_message(link.data, topic, value, blobs)
        except OSError:
            self._refuse_early_exit(link)
        self.phase += link.rank == 1

    def _receive(self, link: Link, topic: str) -> Message:
        self.before_message()
        try:
            heard, value, blobs = read_message(link.data)
        except OSError:
            self._refuse_early_exit(link)
        if not self.is_chief:
            self.phase += 1
            self.phase_began_after, self._received_at = self._received_at, time.time()
        if heard != topic:
            raise Refused(
                f"the workers took different paths through the script: worker {self.task.rank} came to "
                f"{topic!r} and worker {link.rank} to {heard!r}. All must make the same calls of fit, "
                "evaluate and predict."
            )
        return value, blobs

    def _refuse_early_exit(self, link: Link) -> NoReturn:
        link.ended.wait()  # If it died, `watch` ends this process first.
        raise Refused(f"worker {link.rank} left the script before a call that needs every worker.")

    def watch(self, on_note: Callable[[Any], None]) -> tuple[int, bool] | None:
        """Wait for a worker to fail, and return its rank and whether a restart is pointless, or None."""
        with selectors.DefaultSelector() as selector:
            for link in self.links:
                selector.register(link.control, selectors.EVENT_READ, link)
            while selector.get_map():
                for key, _ in selector.select():
                    link = key.data
                    try:
                        if (code := link.control.recv(1)) == _NOTE:
                            on_note(read_message(link.control)[1])
                    except OSError:
                        code = b""
                    if code == _ALL_READ:
                        self._signal(link, _YES)
                    elif code == _YES:
                        link.has_read.set()
                    elif code == _DONE:
                        link.ended.set()
                        selector.unregister(link.control)
                    elif code != _NOTE:
                        return link.rank, code == _GIVEN_UP
        return None

    def leave(self, in_order: bool) -> None:
        """Announce this worker's end. One that ends without doing so has died, and the job may restart."""
        for link in self.links:
            self._signal(link, _DONE if in_order else _GIVEN_UP)
            with contextlib.suppress(OSError):
                link.data.shutdown(socket.SHUT_WR)


def _header(topic: str, value: Any, blobs: Sequence[bytes]) -> bytes:
    text = json.dumps([topic, value, [len(blob) for blob in blobs]]).encode()
    return _LENGTH.pack(len(text)) + text


def write_message(connection: socket.socket, topic: str, value: Any, blobs: Sequence[bytes] = ()) -> None:
    for piece in (_header(topic, value, blobs), *blobs):
        connection.sendall(piece)


def read_message(connection: socket.socket) -> tuple[str, Any, list[bytes]]:
    [length] = _LENGTH.unpack(read_exactly(connection, _LENGTH.size))
    if length > _MOST_HEADER_BYTES:
        raise ConnectionError("the message is not one of tfspeed's")
    topic, value, sizes = json.loads(read_exactly(connection, length))
    return topic, value, [read_exactly(connection, size) for size in sizes]


def read_exactly(connection: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := connection.recv(size, socket.MSG_WAITALL)):
            raise ConnectionError("the connection was closed")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)

"""The chief's connections to the other workers, for batches, decisions and signs of life.

Gradients do not pass here. The workers meet on the chief's TensorFlow port before TensorFlow takes it, so a
cluster needs no other. Where a scheduler has put them all on one host, they meet on a Unix socket that is
named after their job. Messages are JSON and plain bytes: nothing that arrives is unpickled or run.
"""

import contextlib
import hashlib
import json
import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NoReturn

from tfspeed.cluster.job import Rank, Refused
from tfspeed.cluster.rank import LOOPBACK, join_address, split_address
from tfspeed.messages import say

MEETING_SECONDS = 600.0
_GREETING_SECONDS, _RETRY_SECONDS = 10.0, 0.2
_GREETING = b"tfspeed launch 2"
_LENGTH, _MOST_HEADER_BYTES = struct.Struct("!I"), 1 << 26
# A host that vanishes without closing its connections is noticed after about a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}
# The words of a pulse: how a worker has ended; a note of the chief's; and whether the notes have been read.
_DONE, _GIVEN_UP, _NOTE, _ALL_READ, _YES = b"D", b"G", b"N", b"?", b"Y"

Message = tuple[Any, Sequence[bytes]]


@dataclass
class Link:
    rank: int  # of the worker at the other end
    talk: socket.socket
    pulse: socket.socket  # read by a thread, whatever the script is doing
    ended: threading.Event = field(default_factory=threading.Event)  # and in good order
    has_read: threading.Event = field(default_factory=threading.Event)
    notes_read: int = 0


@dataclass
class Team:
    seat: Rank = field(default_factory=Rank)
    links: Sequence[Link] = ()
    addresses: Sequence[str] = ()
    joined_at: float = field(default_factory=time.time)  # or a little before
    phase: int = 0  # how many messages have gone from the chief to this worker, or to the first
    phase_began_after: float = field(default_factory=time.time)
    before_talking: Callable[[], None] = lambda: None
    _heard_at: float = field(default_factory=time.time)
    _notes: int = 0
    _pulsing: threading.RLock = field(default_factory=threading.RLock)

    @property
    def is_chief(self) -> bool:
        return self.seat.rank == 0

    def tell(self, topic: str, value: Any = None, blobs: Sequence[bytes] = ()) -> Message:
        """Every worker gets the chief's value."""
        if not self.is_chief:
            return self.hear(topic)
        for link in self.links:
            self.send(link, topic, value, blobs)
        return value, blobs

    def hear(self, topic: str) -> Message:
        return self._receive(self.links[0], topic)

    def collect(self, topic: str, value: Any = None, blobs: Sequence[bytes] = ()) -> list[Message]:
        """The chief gets every worker's value, in order. The others get none."""
        if self.is_chief:
            return [(value, blobs), *(self._receive(link, topic) for link in self.links)]
        self.send(self.links[0], topic, value, blobs)
        return []

    def agree(self, topic: str, value: Any) -> bool:
        """Whether all have the same value."""
        value = json.loads(json.dumps(value))
        return bool(self.tell(topic, all(other == value for other, _ in self.collect(topic, value)))[0])

    def note(self, value: Any) -> None:
        """Send from any thread of the chief. The workers read it before the chief's next message."""
        with self._pulsing:
            self._notes += 1
            for link in self.links:
                self._pulse(link, _NOTE + _header("note", value, ()))

    def _pulse(self, link: Link, words: bytes) -> None:
        with self._pulsing, contextlib.suppress(OSError):
            link.pulse.sendall(words)

    def wait_for_chief(self, is_in_vain: Callable[[], bool] = lambda: False) -> bool:
        """Until the chief has come as far as its next message, or has ended. Whether it goes on."""
        if self.is_chief:
            return False
        with contextlib.suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self.links[0].talk, selectors.EVENT_READ)
            while not selector.select(0):
                if is_in_vain():
                    return True
                selector.select(_RETRY_SECONDS)
            if self.links[0].talk.recv(1, socket.MSG_PEEK):
                return True
        self.links[0].ended.wait()  # If it died, `watch` ends this process first.
        return False

    def send(self, link: Link, topic: str, value: Any, blobs: Sequence[bytes] = ()) -> None:
        self.before_talking()
        if link.notes_read < (notes := self._notes):
            link.has_read.clear()
            self._pulse(link, _ALL_READ)
            while not (link.ended.is_set() or link.has_read.wait(_RETRY_SECONDS)):
                pass
            link.notes_read = notes
        try:
            _send(link.talk, topic, value, blobs)
        except OSError:
            self._gone(link)
        self.phase += link.rank == 1

    def _receive(self, link: Link, topic: str) -> Message:
        self.before_talking()
        try:
            heard, value, blobs = _receive(link.talk)
        except OSError:
            self._gone(link)
        if not self.is_chief:
            self.phase, self.phase_began_after, self._heard_at = self.phase + 1, self._heard_at, time.time()
        if heard != topic:
            raise Refused(
                f"the workers took different paths through the script: worker {self.seat.rank} came to "
                f"{topic!r} and worker {link.rank} to {heard!r}. All must make the same calls of fit, "
                "evaluate and predict."
            )
        return value, blobs

    def _gone(self, link: Link) -> NoReturn:
        link.ended.wait()  # If it died, `watch` ends this process first.
        raise Refused(f"worker {link.rank} left the script before a call that needs every worker.")

    def watch(self, on_note: Callable[[Any], None]) -> tuple[int, bool] | None:
        """Wait for a worker to fail: its rank, and whether a restart is pointless. None if all end well."""
        with selectors.DefaultSelector() as selector:
            for link in self.links:
                selector.register(link.pulse, selectors.EVENT_READ, link)
            while selector.get_map():
                for key, _ in selector.select():
                    link = key.data
                    try:
                        if (word := link.pulse.recv(1)) == _NOTE:
                            on_note(_receive(link.pulse)[1])
                    except OSError:
                        word = b""
                    if word == _ALL_READ:
                        self._pulse(link, _YES)
                    elif word == _YES:
                        link.has_read.set()
                    elif word == _DONE:
                        link.ended.set()
                        selector.unregister(link.pulse)
                    elif word != _NOTE:
                        return link.rank, word == _GIVEN_UP
        return None

    def leave(self, well: bool) -> None:
        """A worker that ends without this has died, and the job may restart."""
        for link in self.links:
            self._pulse(link, _DONE if well else _GIVEN_UP)
            with contextlib.suppress(OSError):
                link.talk.shutdown(socket.SHUT_WR)


def meet(seat: Rank) -> Team:
    if seat.size == 1:
        return Team(seat)
    deadline = time.monotonic() + MEETING_SECONDS
    links = _accept(seat, deadline) if seat.rank == 0 else [_connect(seat, deadline)]
    for connection in (each for link in links for each in (link.talk, link.pulse)):
        connection.settimeout(None)
        if connection.family == socket.AF_UNIX:
            continue
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in filter(lambda name: hasattr(socket, name), _KEEP_ALIVE):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEP_ALIVE[option])
    team = Team(seat, links)
    # The chief speaks only once its port is free again, and all have come.
    team.tell("met")
    if seat.on_one_host:
        addresses = [join_address(LOOPBACK, port) for port in free_ports(seat.size)]
        addresses[0] = seat.chief or addresses[0]
    else:
        host = links[0].talk.getsockname()[0]
        own = seat.chief if team.is_chief else join_address(host, free_ports(1, host)[0])
        addresses = [address for address, _ in team.collect("address", own)]
    team.addresses, _ = team.tell("addresses", addresses)
    return team


def free_ports(count: int, host: str = LOOPBACK) -> list[int]:
    with contextlib.ExitStack() as held:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        probes = [held.enter_context(socket.socket(family)) for _ in range(count)]
        for probe in probes:
            probe.bind((host, 0))
        return [probe.getsockname()[1] for probe in probes]


def _terms(seat: Rank) -> list[Any]:
    return [seat.size, metadata.version("tfspeed")]


def _job(seat: Rank) -> str:
    """A digest, since the id may hold a key of MPI's."""
    return hashlib.sha256(seat.job_id.encode()).hexdigest()[:32]


def _socket_name(seat: Rank) -> str:
    """In Linux's abstract namespace, where a name needs no shared folder and ends with its process."""
    return f"\0tfspeed-{os.getuid()}-{_job(seat)}"


def _meeting_place(seat: Rank) -> str:
    return seat.chief or _socket_name(seat).replace("\0", "@")


def _listen(seat: Rank) -> socket.socket:
    if not seat.chief:
        return socket.create_server(_socket_name(seat), family=socket.AF_UNIX)
    host, port = split_address(seat.chief)
    # A host often knows itself by another address than the others do.
    interface = host if host in (LOOPBACK, "::1", "localhost") else ""
    both = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((interface, port), family=family, dualstack_ipv6=both)


def _accept(seat: Rank, deadline: float) -> list[Link]:
    arrived: dict[tuple[int, str], socket.socket] = {}
    wanted = {(rank, role) for rank in range(1, seat.size) for role in ("talk", "pulse")}
    place = _meeting_place(seat)
    try:
        server = _listen(seat)
    except OSError as error:
        raise Refused(f"the chief cannot listen at {place}: {os.strerror(error.errno or 0)}.") from None
    with server:
        while late := wanted - arrived.keys():
            if time.monotonic() > deadline:
                ranks = ", ".join(map(str, sorted({rank for rank, _ in late})))
                raise Refused(
                    f"after {MEETING_SECONDS:.0f} s these workers have not reached {place}: {ranks}."
                )
            server.settimeout(1)
            # Whatever else knocks, such as TensorFlow on a worker of the last attempt, is turned away.
            with contextlib.suppress(OSError, TypeError, ValueError):
                connection, _ = server.accept()
                connection.settimeout(_GREETING_SECONDS)
                if _read(connection, len(_GREETING)) != _GREETING:
                    continue
                role, (rank, terms, job), _ = _receive(connection)
                if job != _job(seat):
                    connection.close()
                    continue
                if terms != _terms(seat):
                    raise Refused(
                        f"worker {rank} expects {terms[0]} workers and tfspeed {terms[1]}; "
                        "the chief, {} and {}.".format(*_terms(seat))
                    )
                connection.sendall(_GREETING)
                arrived[rank, role] = connection
    return [Link(rank, arrived[rank, "talk"], arrived[rank, "pulse"]) for rank in range(1, seat.size)]


def _connect(seat: Rank, deadline: float) -> Link:
    told, problem = time.monotonic() + _GREETING_SECONDS, ""
    while time.monotonic() < deadline:
        try:
            with contextlib.ExitStack() as opened:
                talk, pulse = (opened.enter_context(_greet(seat, role)) for role in ("talk", "pulse"))
                opened.pop_all()
                return Link(0, talk, pulse)
        except OSError as error:
            problem = error.strerror or str(error)
        if time.monotonic() > told:
            say(f"waiting for the chief at {_meeting_place(seat)} ({problem})")
            told = deadline
        time.sleep(_RETRY_SECONDS)
    raise Refused(f"no chief has answered at {_meeting_place(seat)} in {MEETING_SECONDS:.0f} s: {problem}.")


def _greet(seat: Rank, role: str) -> socket.socket:
    with contextlib.ExitStack() as opened:
        if seat.chief:
            address = split_address(seat.chief)
            connection = opened.enter_context(socket.create_connection(address, _GREETING_SECONDS))
        else:
            connection = opened.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(_GREETING_SECONDS)
            connection.connect(_socket_name(seat))
        connection.sendall(_GREETING)
        _send(connection, role, [seat.rank, _terms(seat), _job(seat)], ())
        if _read(connection, len(_GREETING)) != _GREETING:
            raise ConnectionError("another job or another version listens there")
        opened.pop_all()
        return connection


def _header(topic: str, value: Any, blobs: Sequence[bytes]) -> bytes:
    text = json.dumps([topic, value, [len(blob) for blob in blobs]]).encode()
    return _LENGTH.pack(len(text)) + text


def _send(connection: socket.socket, topic: str, value: Any, blobs: Sequence[bytes]) -> None:
    for piece in (_header(topic, value, blobs), *blobs):
        connection.sendall(piece)


def _receive(connection: socket.socket) -> tuple[str, Any, list[bytes]]:
    [length] = _LENGTH.unpack(_read(connection, _LENGTH.size))
    if length > _MOST_HEADER_BYTES:
        raise ConnectionError("the message is not one of tfspeed's")
    topic, value, sizes = json.loads(_read(connection, length))
    return topic, value, [_read(connection, size) for size in sizes]


def _read(connection: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := connection.recv(size, socket.MSG_WAITALL)):
            raise ConnectionError("the connection was closed")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)

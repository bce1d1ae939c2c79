"""Connect a job's workers to their chief, and choose the addresses of TensorFlow's servers.

They meet on the chief's TensorFlow port before TensorFlow takes it, so a cluster needs no other. Where all
are on one host and no port was named, they meet on a Unix socket that is named after their job.
"""

import contextlib
import hashlib
import os
import socket
import time
from importlib import metadata
from typing import Any

from tfspeed.cluster.job import Refused, Task
from tfspeed.cluster.transport.addresses import LOOPBACK, free_addresses, split_address
from tfspeed.cluster.transport.team import Link, Team, read_exactly, read_message, write_message
from tfspeed.messages import say

_MEETING_SECONDS, _GREETING_SECONDS, _RETRY_SECONDS = 600.0, 10.0, 0.2
_GREETING = b"tfspeed launch 2"
# A host that vanishes without closing its connections is noticed after about a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


def meet(task: Task) -> Team:
    """Wait until every worker has connected to the chief, and return this worker's view of the team."""
    if task.size == 1:
        return Team(task)
    deadline = time.monotonic() + _MEETING_SECONDS
    links = _accept(task, deadline) if task.rank == 0 else [_connect(task, deadline)]
    for connection in (each for link in links for each in (link.data, link.control)):
        connection.settimeout(None)
        if connection.family == socket.AF_UNIX:
            continue
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in filter(lambda name: hasattr(socket, name), _KEEP_ALIVE):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEP_ALIVE[option])
    team = Team(task, links)
    # The chief speaks only once its port is free again, and all have come.
    team.broadcast("met")
    if task.on_one_host:
        addresses = free_addresses(task.size)
        addresses[0] = task.chief or addresses[0]
    else:
        host = links[0].data.getsockname()[0]
        own = task.chief if team.is_chief else free_addresses(1, host)[0]
        addresses = [address for address, _ in team.gather("address", own)]
    team.addresses, _ = team.broadcast("addresses", addresses)
    return team


def _terms(task: Task) -> list[Any]:
    """Return what must be the same on all workers of a job."""
    return [task.size, metadata.version("tfspeed")]


def _job_key(task: Task) -> str:
    # The id is hashed, since it may hold a key of MPI's.
    return hashlib.sha256(task.job_id.encode()).hexdigest()[:32]


def _socket_name(task: Task) -> str:
    # In Linux's abstract namespace, a name needs no shared folder and ends with its process.
    return f"\0tfspeed-{os.getuid()}-{_job_key(task)}"


def _meeting_place(task: Task) -> str:
    return task.chief or _socket_name(task).replace("\0", "@")


def _listen(task: Task) -> socket.socket:
    if not task.chief:
        return socket.create_server(_socket_name(task), family=socket.AF_UNIX)
    host, port = split_address(task.chief)
    # A host often knows itself by another address than the others do.
    interface = host if host in (LOOPBACK, "::1", "localhost") else ""
    both = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((interface, port), family=family, dualstack_ipv6=both)


def _accept(task: Task, deadline: float) -> list[Link]:
    arrived: dict[tuple[int, str], socket.socket] = {}
    wanted = {(rank, role) for rank in range(1, task.size) for role in ("data", "control")}
    place = _meeting_place(task)
    try:
        server = _listen(task)
    except OSError as error:
        raise Refused(f"the chief cannot listen at {place}: {os.strerror(error.errno or 0)}.") from None
    with server:
        while late := wanted - arrived.keys():
            if time.monotonic() > deadline:
                ranks = ", ".join(map(str, sorted({rank for rank, _ in late})))
                raise Refused(
                    f"after {_MEETING_SECONDS:.0f} s these workers have not reached {place}: {ranks}."
                )
            server.settimeout(1)
            # Whatever else connects, such as TensorFlow on a worker of the last attempt, is turned away.
            with contextlib.suppress(OSError, TypeError, ValueError):
                connection, _ = server.accept()
                connection.settimeout(_GREETING_SECONDS)
                if read_exactly(connection, len(_GREETING)) != _GREETING:
                    continue
                role, (rank, terms, job), _ = read_message(connection)
                if job != _job_key(task):
                    connection.close()
                    continue
                if terms != _terms(task):
                    raise Refused(
                        f"worker {rank} expects {terms[0]} workers and tfspeed {terms[1]}; "
                        "the chief, {} and {}.".format(*_terms(task))
                    )
                connection.sendall(_GREETING)
                arrived[rank, role] = connection
    return [Link(rank, arrived[rank, "data"], arrived[rank, "control"]) for rank in range(1, task.size)]


def _connect(task: Task, deadline: float) -> Link:
    warn_at, problem = time.monotonic() + _GREETING_SECONDS, ""
    while time.monotonic() < deadline:
        try:
            with contextlib.ExitStack() as opened:
                data, control = (opened.enter_context(_greet(task, role)) for role in ("data", "control"))
                opened.pop_all()
                return Link(0, data, control)
        except OSError as error:
            problem = error.strerror or str(error)
        if time.monotonic() > warn_at:
            say(f"waiting for the chief at {_meeting_place(task)} ({problem})")
            warn_at = deadline
        time.sleep(_RETRY_SECONDS)
    raise Refused(f"no chief has answered at {_meeting_place(task)} in {_MEETING_SECONDS:.0f} s: {problem}.")


def _greet(task: Task, role: str) -> socket.socket:
    with contextlib.ExitStack() as opened:
        if task.chief:
            address = split_address(task.chief)
            connection = opened.enter_context(socket.create_connection(address, _GREETING_SECONDS))
        else:
            connection = opened.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(_GREETING_SECONDS)
            connection.connect(_socket_name(task))
        connection.sendall(_GREETING)
        write_message(connection, role, [task.rank, _terms(task), _job_key(task)])
        if read_exactly(connection, len(_GREETING)) != _GREETING:
            raise ConnectionError("another job or another version listens there")
        opened.pop_all()
        return connection

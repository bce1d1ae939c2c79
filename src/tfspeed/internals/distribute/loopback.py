"""Make TensorFlow's servers listen on the loopback address only.

They bind to every interface whatever address they are given, and no setting changes that. So while one
starts, TensorFlow's own calls of `bind` get 127.0.0.1 in place of the wildcard. That needs no privilege, and
leaves no moment in which the port is open. The script's sockets are not touched.
"""

import contextlib
import ctypes
import errno
import ipaddress
import os
import platform
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tfspeed.internals.distribute import native_calls
from tfspeed.refusal import Refusal

# For each family: where a `sockaddr` holds the host, and the host that takes the wildcard's place.
_HOSTS: dict[int, tuple[slice, bytes]] = {
    socket.AF_INET: (slice(4, 8), ipaddress.ip_address("127.0.0.1").packed),
    socket.AF_INET6: (slice(8, 24), ipaddress.ip_address("::ffff:127.0.0.1").packed),
}
_libc = ctypes.CDLL(None, use_errno=True)
_CODE = "not-confined"


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """Confine the servers that start in this block. Raise a Refusal where that cannot be done."""
    if platform.libc_ver()[0] != "glibc" or sys.maxsize < 1 << 32 or sys.byteorder != "little":
        raise Refusal(_CODE, "TensorFlow listens on every interface, which tfspeed can prevent on Linux only")
    # gRPC sends even a call to this host through `http_proxy`.
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")  # noqa: SIM112
    if {"http_proxy", "https_proxy", "grpc_proxy"} & os.environ.keys() and "127.0.0.1" not in exempt:
        os.environ["no_grpc_proxy"] = ",".join(filter(None, ["127.0.0.1", *exempt]))  # noqa: SIM112
    with contextlib.ExitStack() as redirections:
        for name, callback in (("bind", _bind), ("listen", _listen)):
            if not (slots := native_calls.slots_of(name, _is_of_tensorflow)):
                raise Refusal(_CODE, f"this TensorFlow's calls of `{name}` cannot be kept to this host")
            try:
                redirections.enter_context(native_calls.redirected(slots, callback))
            except OSError as error:
                raise Refusal(_CODE, f"TensorFlow's ports cannot be kept to this host: {error}") from None
        yield


def _is_of_tensorflow(library: Path) -> bool:
    # Conda's build has its libraries, and gRPC's, outside the package.
    package = Path(tf.__file__).resolve().parent
    return library.is_relative_to(package) or library.name.startswith(("libtensorflow", "libgrpc"))


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, use_errno=True)
def _bind(descriptor: int, pointer: int, size: int) -> int:
    address = bytearray(ctypes.string_at(pointer, size))
    if (host := _HOSTS.get(_family(address))) is not None and not any(address[host[0]]):
        address[host[0]] = host[1]
    return int(_libc.bind(descriptor, bytes(address), size))


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, use_errno=True)
def _listen(descriptor: int, backlog: int) -> int:
    """Refuse a socket whose `bind` was cut short, as by Ctrl-C: it would listen on every interface."""
    address = ctypes.create_string_buffer(128)
    _libc.getsockname(descriptor, address, ctypes.byref(ctypes.c_uint32(len(address))))
    if (host := _HOSTS.get(_family(address.raw))) is not None and address.raw[host[0]] != host[1]:
        ctypes.set_errno(errno.EACCES)
        return -1
    return int(_libc.listen(descriptor, backlog))


def _family(address: bytes | bytearray) -> int:
    return int.from_bytes(address[:2], sys.byteorder)

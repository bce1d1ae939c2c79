"""Network namespaces for the launch benchmarks."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def can_make_namespaces() -> bool:
    if not all(map(shutil.which, ("ip", "nsenter", "unshare"))):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


@contextlib.contextmanager
def _namespace() -> Iterator[int]:
    """The process that holds it. The namespace and its links end with that process."""
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder.pid


def _inside(holder: int) -> list[str]:
    return ["nsenter", "--target", str(holder), "--net"]


@contextlib.contextmanager
def loopback_only() -> Iterator[list[str]]:
    """What to put before a command; nothing where no namespace can be made."""
    if not can_make_namespaces():
        yield []
        return
    with _namespace() as holder:
        yield _inside(holder)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[list[str]]]:
    """What to put before a command to run it at each of ADDRESSES. They reach only each other."""
    with _namespace() as first, _namespace() as second:
        pair = f"ip link add wire type veth peer name wire netns {second}"
        subprocess.run([*_inside(first), *pair.split()], check=True)
        for holder, address in zip((first, second), ADDRESSES, strict=True):
            for command in (f"ip address add {address}/24 dev wire", "ip link set wire up"):
                subprocess.run([*_inside(holder), *command.split()], check=True)
        yield [_inside(first), _inside(second)]

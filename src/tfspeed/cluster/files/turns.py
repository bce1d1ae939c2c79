"""Let a host's workers take turns at files that all of them write and the chief does not write for them."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator

# Each byte of the file has a lock of its own.
_TURN, _PRESENT = 0, 1
_lockf, _unlink = fcntl.lockf, os.unlink  # before they are patched


class Turns:
    """A lock among a host's workers, in a file that also holds the last phase in which one has written."""

    def __init__(self, job: str) -> None:
        self._path = os.path.join(tempfile.gettempdir(), f"tfspeed-turns-{job}")
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        _lockf(self._file, fcntl.LOCK_SH, 1, _PRESENT)
        self._is_held = self._is_writing = False
        self._first_in = -1  # the last phase in which this worker was the first to write

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Wait until no other worker is writing. A `claim` in the block keeps the turn afterwards."""
        if not self._is_held:
            _lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
            self._is_held = True
        try:
            yield
        finally:
            if not self._is_writing:
                self.release()

    def follows_another(self, phase: int) -> bool:
        """Return whether another worker has already written in this phase."""
        return self._first_in != phase and int(os.pread(self._file, 20, 0) or -1) >= phase

    def claim(self, phase: int) -> None:
        self._is_writing = True
        if not self.follows_another(phase):
            self._first_in = phase
            os.pwrite(self._file, b"%20d" % phase, 0)

    def release(self) -> None:
        if self._is_held:
            _lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
            self._is_held = self._is_writing = False

    def close(self) -> None:
        """Give the lock up for good. The last worker to do so deletes the file."""
        self.release()
        _lockf(self._file, fcntl.LOCK_UN, 1, _PRESENT)
        with contextlib.suppress(OSError):
            _lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _PRESENT)
            _unlink(self._path)

"""Draw a line of live figures at the foot of the terminal.

The command writes straight to the terminal, so we cannot redraw round its output. Instead the terminal is
told to scroll all rows but the last, as apt does for its progress bar.
"""

import contextlib
import os
import signal
import statistics
import threading
from collections.abc import Iterator

from tfspeed.machine.command import in_the_foreground
from tfspeed.machine.samples import Sample
from tfspeed.report import units

_STDERR = 2
_SAVE, _RESTORE = "\x1b7", "\x1b8"  # the cursor, with its colours
_MAKE_ROOM = "\x1bD\x1b[A"  # down a row, scrolling if it was the last, and up again
_ERASE_BELOW = "\x1b[J"
_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 16


def is_possible() -> bool:
    return os.name == "posix" and os.isatty(_STDERR) and os.environ.get("TERM", "dumb") != "dumb"


def format_line(sample: Sample, *, bars: bool) -> str:
    minutes, seconds = divmod(round(sample.seconds), 60)
    return " | ".join([f"{minutes // 60}:{minutes % 60:02}:{seconds:02}", *_figures(sample, bars)])


def _figures(sample: Sample, bars: bool) -> Iterator[str]:
    held = {index: gpu.reading for index, gpu in sample.gpus.items() if gpu.ours}
    if readings := list(held.values()):
        figures = [f"{reading.percent:.0f}%" for reading in readings if reading.percent is not None]
        if memory := sum(reading.memory_bytes or 0 for reading in readings):
            figures.append(units.size(memory))
        if watts := sum(reading.watts or 0 for reading in readings):
            figures.append(f"{watts:.0f} W")
        yield f"GPU {' '.join(figures)}"
    elif sample.gpus:
        yield "GPU unused"
    cores = _bars(list(sample.core_percents.values())) if bars else ""
    yield f"CPU {sample.cpu_seconds / sample.span:.1f}/{len(sample.core_percents)} {cores}".rstrip()
    yield f"memory {units.size(sample.memory_bytes)}"
    if sample.read_bytes is not None and sample.written_bytes is not None:
        read, written = sample.read_bytes / sample.span, sample.written_bytes / sample.span
        yield f"read {units.size(read)}/s, written {units.size(written)}/s"


def _bars(percents: list[float]) -> str:
    each = -(-len(percents) // _MOST_BARS) or 1
    means = (statistics.fmean(percents[start : start + each]) for start in range(0, len(percents), each))
    return "".join(_BARS[min(int(mean / 100 * len(_BARS)), len(_BARS) - 1)] for mean in means)


class StatusLine:
    def __init__(self) -> None:
        self._rows = 0  # of the terminal, while its last is ours
        self._closed = False
        self._lock = threading.RLock()
        self._unicode = (os.device_encoding(_STDERR) or "").lower().startswith("utf")
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._suspend)

    def __call__(self, sample: Sample) -> None:
        with self._lock, contextlib.suppress(OSError):  # the terminal may have gone
            columns, rows = os.get_terminal_size(_STDERR)
            if self._closed or rows < 3 or not in_the_foreground():
                return
            room = "" if rows == self._rows else _MAKE_ROOM
            if room and self._rows:
                room = _ERASE_BELOW + room  # after a resize, our old line is somewhere there
            text = f" {format_line(sample, bars=self._unicode)}"[: columns - 1].ljust(columns - 1)
            drawn = f"\x1b[1;{rows - 1}r\x1b[{rows};1H\x1b[0;7m{text}\x1b[0m\x1b[K"
            # One write, which the terminal's driver does not mix with the command's.
            os.write(_STDERR, f"{room}{_SAVE}{drawn}{_RESTORE}".encode())
            self._rows = rows

    def close(self) -> None:
        self._closed = True
        self._erase()

    def _erase(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._rows:
                rows, self._rows = self._rows, 0
                os.write(_STDERR, f"{_SAVE}\x1b[r\x1b[{rows};1H\x1b[2K{_RESTORE}".encode())

    def _suspend(self, number: int, _frame: object) -> None:
        """Give the shell its whole terminal back at Ctrl-Z."""
        with self._lock:
            self._erase()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, self._suspend)

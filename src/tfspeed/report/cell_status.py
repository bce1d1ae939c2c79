"""Show one line under a notebook's cell that says what tfspeed is doing, and take it away again."""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfspeed.report.wording import printable

_SECONDS_BETWEEN_UPDATES = 0.25
_handles: list[Any] = []  # of the running cell's line, if it has one
_standing = [""]  # what the line says while nothing else is going on


def stand(words: str) -> None:
    """Keep a line until `clear`. Progress then appears there, and does not cut Keras's own bar in two."""
    _standing[0] = words
    _show(words)


def clear() -> None:
    _standing[0] = ""
    while _handles:
        _handles.pop().update({"text/html": "", "text/plain": ""}, raw=True)


@contextlib.contextmanager
def progress(adds_a_line: bool = True) -> Iterator[Callable[[str, float], None]]:
    """Yield a function that shows what is being tried, and the share of the budget that is spent.

    A search in the background may outlast its cell, so it adds no line, and writes only on one that stands.
    """
    shown_at, adds_a_line = 0.0, adds_a_line and not _handles

    def show(doing: str, share: float) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _SECONDS_BETWEEN_UPDATES:
            shown_at = time.monotonic()
            _show(doing, share, adds_a_line)

    try:
        yield show
    finally:
        if adds_a_line:
            clear()
        else:
            _show(_standing[0], adds_a_line=False)


def _show(words: str, share: float | None = None, adds_a_line: bool = True) -> None:
    text = f"tfspeed: {printable(words)}"
    bar = "" if share is None else f' <progress value="{min(share, 0.99):.2f}"></progress>'
    bundle = {"text/plain": text, "text/html": f'<span style="opacity: 0.7">{html.escape(text)}{bar}</span>'}
    for handle in _handles[:]:  # The cell may end meanwhile.
        handle.update(bundle, raw=True)
    if adds_a_line and not _handles:
        _handles.append(sys.modules["IPython.display"].display(bundle, raw=True, display_id=True))

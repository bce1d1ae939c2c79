"""Keep a script's signal handlers from seeing the weights of a trial, which one might save."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Signals for which the script has a handler are delivered after the block. Ctrl-C is not held."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    own = {n: h for n, h in handlers.items() if callable(h) and h is not signal.default_int_handler}
    arrived: list[int] = []
    for number in own:
        signal.signal(number, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in own.items():
            signal.signal(number, handler)
        for held in arrived:
            signal.raise_signal(held)

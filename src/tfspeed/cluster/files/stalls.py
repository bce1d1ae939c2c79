"""Notice that the chief stands still, as when it polls for a file that another worker waits to write."""

import sys
import threading
import time
from collections.abc import Callable

from tfspeed.internals.patches import patch

_TICK_SECONDS = 0.25
# A stall is so many ticks in `time.sleep`, or so many looks at one native call, such as a barrier of MPI's.
_TICKS_ASLEEP, _TICKS_A_LOOK, _LOOKS_IN_ONE_CALL = 6, 40, 6
# Code in these waits for work to be done, and not for a worker's file.
_WORKING = {"http.client", "subprocess", "tfspeed.cluster.transport.team"}


def watch(on_stall: Callable[[], None]) -> None:
    """Call back, from a thread, after each stall of the main thread."""
    main, is_asleep = threading.main_thread(), False

    def sleep(original: Callable[[float], None], seconds: float) -> None:
        nonlocal is_asleep
        if threading.current_thread() is not main:
            return original(seconds)
        is_asleep = True
        try:
            return original(seconds)
        finally:
            is_asleep = False

    def tick() -> None:
        never, last, ticks, asleep, looks = threading.Event(), None, 0, 0, 0
        while not never.wait(_TICK_SECONDS):
            ticks, asleep = ticks + 1, asleep + 1 if is_asleep and _place_of(main) else 0
            if ticks % _TICKS_A_LOOK == 0:
                place = _place_of(main)
                last, looks = place, looks + 1 if place and place == last else 0
            if asleep >= _TICKS_ASLEEP or looks >= _LOOKS_IN_ONE_CALL:
                asleep = looks = 0
                on_stall()

    patch(time, "sleep", sleep)
    threading.Thread(target=tick, daemon=True).start()


def _place_of(thread: threading.Thread) -> list[tuple[int, int]]:
    """List the thread's frames and their instructions. The list is empty while it waits for work."""
    frame, place = sys._current_frames().get(thread.ident or 0), []
    while frame is not None:
        if frame.f_globals.get("__name__") in _WORKING:
            return []
        place.append((id(frame), frame.f_lasti))
        frame = frame.f_back
    return place

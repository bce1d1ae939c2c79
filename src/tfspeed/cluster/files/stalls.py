"""Notice that the chief stands still, as when it polls for a file that another worker waits to write."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable

from tfspeed.internals.frames import module_of, outwards
from tfspeed.internals.patches import Undo, patch

_TICK_SECONDS = 0.25
# A stall is so many ticks in `time.sleep`, or so many samples in one native call, such as an MPI barrier.
_TICKS_ASLEEP, _TICKS_A_SAMPLE, _SAMPLES_IN_ONE_CALL = 6, 40, 6
# Code in these waits for work to be done, and not for a worker's file.
_WORKING = {"http.client", "subprocess", "tfspeed.cluster.transport.team"}


def watch(on_stall: Callable[[], None]) -> Undo:
    """Call back, from a thread, after each stall of the main thread."""
    main, is_asleep, stopped = threading.main_thread(), False, threading.Event()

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
        last, ticks, asleep, samples = None, 0, 0, 0
        while not stopped.wait(_TICK_SECONDS):
            ticks, asleep = ticks + 1, asleep + 1 if is_asleep and _stack_of(main) else 0
            if ticks % _TICKS_A_SAMPLE == 0:
                stack = _stack_of(main)
                last, samples = stack, samples + 1 if stack and stack == last else 0
            if asleep >= _TICKS_ASLEEP or samples >= _SAMPLES_IN_ONE_CALL:
                asleep = samples = 0
                on_stall()

    undo = contextlib.ExitStack()
    undo.callback(stopped.set)
    undo.callback(patch(time, "sleep", sleep))
    threading.Thread(target=tick, daemon=True).start()
    return undo.close


def _stack_of(thread: threading.Thread) -> list[tuple[int, int]]:
    """List the thread's frames and their instructions. The list is empty while it waits for work."""
    frames = list(outwards(sys._current_frames().get(thread.ident or 0)))
    return (
        [(id(each), each.f_lasti) for each in frames] if _WORKING.isdisjoint(map(module_of, frames)) else []
    )

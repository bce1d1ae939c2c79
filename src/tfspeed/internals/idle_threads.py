"""Tell whether TensorFlow's threads are all waiting for one another, so that none has work under way."""

import os
import sys
import threading
from pathlib import Path

# The system calls in which a thread waits for another, and in which it sleeps.
_FUTEX_AND_SLEEP = {"x86_64": ("202", "230"), "aarch64": ("98", "115")}
_OF_THE_DRIVER = b"cuda"  # These threads poll the GPU for ever, and run no pipeline.


def are_all_idle(with_thread: threading.Thread) -> bool:
    """Return whether it is known that neither this thread nor a native one runs, sleeps or reads."""
    if sys.platform != "linux" or os.uname().machine not in _FUTEX_AND_SLEEP:
        return False
    futex, sleep = _FUTEX_AND_SLEEP[os.uname().machine]
    others = (thread.native_id for thread in threading.enumerate() if thread is not with_thread)
    left_out = {str(number) for number in (*others, threading.get_native_id())}
    before = _waits_begun_by_others()
    try:
        calls = [
            (task / "syscall").read_text().partition(" ")[0]
            for task in Path("/proc/self/task").iterdir()
            if task.name not in left_out and not (task / "comm").read_bytes().startswith(_OF_THE_DRIVER)
        ]
    except OSError:  # A thread has ended meanwhile, or the kernel does not tell.
        return False
    # tf.data's memory logger always sleeps.
    is_idle = [call for call in calls if call != futex] in ([], [sleep])
    # One thread may have woken another that had been looked at, and then begun to wait itself.
    return is_idle and _waits_begun_by_others() == before


def _waits_begun_by_others() -> int:
    import resource

    whole, own = (resource.getrusage(who).ru_nvcsw for who in (resource.RUSAGE_SELF, resource.RUSAGE_THREAD))
    return whole - own

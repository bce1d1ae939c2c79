"""Share calls among the cores, with threads that end when the calls have."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_threads(work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    """Return `work` of each item. This thread takes part, and does it all if no other can be started."""
    # A pool's idle threads would hold up a script that joins all threads, and be missing in a forked child.
    waiting, results, errors = enumerate(items), dict[int, _Result](), list[BaseException]()

    def take_turns() -> None:
        try:
            for number, item in waiting:
                if not errors:
                    results[number] = work(item)
        except BaseException as error:  # noqa: BLE001 - it is raised again below
            errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # Python is exiting, or the process has too many threads.
        for _ in range(min(threads, len(items)) - 1):
            (helper := threading.Thread(target=take_turns, name="tfspeed-pictures", daemon=True)).start()
            helpers.append(helper)
    take_turns()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]

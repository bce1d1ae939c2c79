"""Print tfspeed's own messages on standard error, beside whatever the script prints."""

import contextlib
import sys


def say(words: str) -> None:
    # A closed pipe, or a terminal that has hung up, must not stop the work in hand.
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"tfspeed: {words}", file=sys.stderr, flush=True)

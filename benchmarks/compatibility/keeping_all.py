"""The tfspeed command, keeping every legal rewrite however small the job, so that a check exercises them."""

import sys

from tfspeed.cli import main
from tfspeed.experiment import engine, statistics
from tfspeed.internals.imports import after_import


def pretend_input_is_slow() -> None:
    sys.modules["tfspeed.autotune.segment"].Segment.rough_seconds = lambda *_: 1e3


if __name__ == "__main__":
    engine.compare = lambda *_: statistics.Comparison((2e3,) * 3, (1e3,) * 3)
    after_import("tfspeed.autotune.segment", pretend_input_is_slow)
    main()

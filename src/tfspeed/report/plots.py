"""Draw plots as inline SVG.

matplotlib runs in a process of its own. A report is often written from an exit handler of the user's script,
which has its own matplotlib settings, may shadow modules, and in Python 3.12 can no longer start the thread
that matplotlib's first import needs.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tfspeed.report.blocks import Plot, Series
from tfspeed.report.wording import printable

_PROGRAM = Path(__file__).with_name("drawing.py")


@dataclass(frozen=True)
class Drawing:
    narrow: str = ""
    wide: str = ""
    failure: str = ""


def draw(plots: Sequence[Plot]) -> list[Drawing]:
    if not plots:
        return []
    request = [asdict(replace(plot, series=tuple(_drawable(s, plot) for s in plot.series))) for plot in plots]
    done = subprocess.run(
        [sys.executable, "-P", _PROGRAM],
        input=json.dumps(request, default=float),
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, "MPLBACKEND": "svg"},
    )
    if done.returncode:
        # The rest of the page is worth having, after hours of training.
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        return [Drawing(failure=f"This plot could not be drawn: {cause}")] * len(plots)
    return [Drawing(**drawn) for drawn in json.loads(done.stdout)]


def _drawable(series: Series, plot: Plot) -> Series:
    """Return the series without the points that have no place on the axes, such as a loss that diverged."""
    kept = [
        number
        for number, (x, y) in enumerate(series.points)
        if math.isfinite(x) and math.isfinite(y) and (x > 0 or not plot.log_x)
    ]
    return replace(
        series,
        points=tuple(series.points[number] for number in kept),
        labels=tuple(printable(series.labels[number]) for number in kept if series.labels),
        errors=tuple(series.errors[number] for number in kept if series.errors),
    )

"""The blocks that a report is made of. They hold the wording; the terminal and the page only lay them out.

All strings are plain text.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Paragraph:
    text: str
    title: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    numeric: tuple[str, ...] = ()  # the columns to align right
    marked: tuple[int, ...] = ()  # the rows to stress
    note: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    points: tuple[tuple[float, float], ...]
    joined: bool = True  # a line, or else dots
    labels: tuple[str, ...] = ()  # one a point, if any
    errors: tuple[float, ...] = ()  # half the height of each point's bar, if any


@dataclass(frozen=True)
class Plot:
    """Describes a plot, which only the page shows."""

    title: str
    x_label: str
    y_label: str
    series: tuple[Series, ...]
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    note: str = ""


@dataclass(frozen=True)
class Waterfall:
    """Shows the time that is left after each change. The first step is the job as written."""

    title: str
    steps: tuple[tuple[str, float], ...]  # a label and seconds
    note: str = ""


Block = Paragraph | Table | Plot | Waterfall

"""A place in the user's source code, which is a file or a notebook's cell."""

import os
import re
from dataclasses import dataclass
from typing import Any

from tfspeed.ipython import running_shell

# The names under which tfspeed itself compiles a cell.
_OWN_CELL = re.compile(r"(?i:\.ipynb), (cell \d+)$|^<(?:timed )?(cell \d+)>$")


@dataclass(frozen=True)
class Place:
    file: str
    line: int


def file_and_line(place: Place | None) -> tuple[str | None, int | None]:
    return (None, None) if place is None else (place.file, place.line)


def describe(file: str | None, line: int | None) -> str:
    """Return "train.py:31", or "cell 3, line 2"."""
    if not file:
        return ""
    if cell := cell_of(file):
        return cell if line is None else f"{cell}, line {line}"
    return os.path.basename(file) + ("" if line is None else f":{line}")


def line_in_words(place: Place) -> str:
    """Return "line 18" for use in a sentence. A notebook has many of those, so there it names the cell."""
    return describe(place.file, place.line) if cell_of(place.file) else f"line {place.line}"


def with_cells_named(value: Any) -> Any:
    """Return a report's JSON with "cell 3" for each `file` that is a kernel's name for a cell."""
    if isinstance(value, dict):
        file = value.get("file")
        cell = isinstance(file, str) and ".ipynb, " not in file and cell_of(file)
        named = {key: with_cells_named(each) for key, each in value.items()}
        return {**named, "file": cell} if cell else named
    return type(value)(map(with_cells_named, value)) if type(value) in (list, tuple) else value


def cell_of(file: str) -> str | None:
    """Return "cell 3" if code of this file name is a notebook's."""
    if own := _OWN_CELL.search(file):
        return own[1] or own[2]
    name_of = getattr(getattr(running_shell(), "compile", None), "format_code_name", None)
    # IPython answers ("Cell", "In[3]"), with the number that the notebook shows beside the cell.
    number = (named := name_of and name_of(file)) and re.search(r"\d+", named[1])
    return f"cell {number[0]}" if number else None

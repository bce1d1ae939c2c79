"""Find a transformation of a dataset whose result the script drops. A dataset is never changed in place."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

import tensorflow as tf

from tfspeed.compiler.ir import walk
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings.subject import Examined, finding
from tfspeed.internals import callers
from tfspeed.internals.data import datasets
from tfspeed.internals.data.side_tables import SideTable, can_be_a_key
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.report.entries import Finding

# Not `take`, `skip` or `batch`, which a notebook often calls only to show their result.
_COSTS: dict[str, tuple[Literal["wrong", "slow"], str]] = {
    "map": ("wrong", "its function is applied to no example"),
    "filter": ("wrong", "no example is left out"),
    "shuffle": ("wrong", "the examples are not shuffled"),
    "concatenate": ("wrong", "the other examples are not added"),
    "cache": ("slow", "nothing is cached"),
    "prefetch": ("slow", "nothing is read ahead"),
}
_CHAINED = (*_COSTS, "batch", "padded_batch", "repeat")


@dataclass(frozen=True)
class _Dropped:
    method: str
    place: Place
    function: CodeType | None


_dropped: SideTable[list[_Dropped]] = SideTable()  # by the datasets behind the result


def note_dataset() -> None:
    """Note a dataset that is being made, if the statement that makes it keeps no result."""
    frame = sys._getframe()
    while frame.f_back is not None and not is_users(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    caller, method = frame.f_back, frame.f_code.co_name
    if caller is None or method not in _COSTS or not (caller := callers.dropping_frame(caller, _CHAINED)):
        return
    source: Any = frame.f_locals.get("self")
    function = getattr(frame.f_locals.get("map_func", frame.f_locals.get("predicate")), "__code__", None)
    # A map that only prints is a look at the shapes.
    if isinstance(source, tf.data.Dataset) and not (function and "print" in function.co_names):
        dropped = _Dropped(method, Place(caller.f_code.co_filename, caller.f_lineno), function)
        while can_be_a_key(source := datasets.unwrapped(source)):
            _dropped.set(source, [*(_dropped.get(source) or ()), dropped])
            if (parts := datasets.take_apart(source)) is None or len(parts.inputs) != 1:
                break
            [source] = parts.inputs


def unused_stage(pipeline: Examined) -> Iterator[Finding]:
    stages, reported = list(walk(pipeline.root)), set[Place]()
    for dropped in dict.fromkeys(each for stage in stages for each in _dropped.get(stage.owner) or ()):
        others = (
            datasets.take_apart(s.owner) for s in stages if origins.library_call(s.owner) == dropped.method
        )
        if any(parts is not None and parts.code is dropped.function for parts in others):
            continue  # The script has made the same call again, and kept that.
        kind, cost = _COSTS[dropped.method]
        if dropped.place in reported:
            continue  # A line has one finding of a code, and a wrong one must not give way to a slow one.
        if kind == "wrong":
            reported.add(dropped.place)
        cause = f"{dropped.method}() returns a new dataset, and this line throws it away"
        cure = f"Keep the result, as in dataset = dataset.{dropped.method}(...)."
        yield finding("unused-result", kind, dropped.place, cause, cost, cure)

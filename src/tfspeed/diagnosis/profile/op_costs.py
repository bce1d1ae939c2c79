"""Find the costly ops inside a stage's functions, with the user's lines."""

import collections
import re
from dataclasses import replace

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.ir import edit
from tfspeed.compiler.ir.ops import NUMBER, Op
from tfspeed.compiler.ir.places import place_of_op
from tfspeed.compiler.ir.stages import Stage
from tfspeed.diagnosis.profile import tracing
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.graph import traces
from tfspeed.place import Place

_SECONDS, _MOST_ELEMENTS = 0.2, 200
_NUMBERED = re.compile(rf"(?:^|/){NUMBER[1:]}(\d+)x")


def shares(alone: Stage, prober: Prober) -> dict[tuple[str, Place | None], float]:
    """Return the shares of the stage's time, by op type and line. `alone` has its inputs in memory."""
    ops: list[Op] = []

    def numbered(op: Op) -> Op:
        if op.type.startswith("tfspeed."):
            return op
        ops.append(op)
        return op.with_attrs(**{NUMBER: len(ops) - 1})

    functions = {name: edit.with_each_op(function, numbered) for name, function in alone.functions.items()}
    probe = prober.for_timing(replace(alone, functions=functions))

    def read() -> None:
        # An iterator that was made before the trace could have read ahead all that is asked of it.
        elements = datasets.flat_iterator(probe)
        for _ in Stopwatch(_SECONDS, most=_MOST_ELEMENTS).over(elements):
            pass

    seconds: dict[int, float] = collections.defaultdict(float)
    with tracing.recorded(read, every_op=True) as trace:
        for name, taken in traces.events(trace):
            # An op inside a branch or a loop has the names of those before its own.
            if numbers := _NUMBERED.findall(name):
                seconds[int(numbers[-1])] += taken
    found: dict[tuple[str, Place | None], float] = collections.defaultdict(float)
    for number, taken in seconds.items():
        if not ops[number].bodies or ops[number].bodies[0].compiled:
            found[ops[number].type, place_of_op(ops[number])] += taken
    return {key: taken / sum(found.values()) for key, taken in found.items() if taken}

"""Count without a function: `Dataset.counter()`, which is `tensor | repeat | scan`, becomes `range`.

A scan calls its function for each element, and that costs as much as a light map.
"""

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Function, Kind, Source, Stage
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.rewriting.zips import repeated_parts

# Within these bounds the range has over 2**50 elements, which no reader comes to the end of.
_END, _LARGEST_START, _LARGEST_STEP = 1 << 62, 1 << 60, 1 << 10


def count_up(stage: Stage, facts: Facts) -> Proposals:
    if stage.kind is not Kind.SCAN or not repeated_parts(stage.source):
        return
    if len(state := stage.arguments["initial_state"]) != 1 or not (step := _step(stage.functions["f"])):
        return
    start = int(state[0])
    if abs(start) <= _LARGEST_START and abs(step) <= _LARGEST_STEP:
        # The repeat is never reached. It tells the reader that the numbers have no end.
        numbers = tf.data.Dataset.range(start, _END if step > 0 else -_END, step).repeat()
        yield Rewrite(
            Source(op=Kind.RANGE.op, spec=stage.spec, owner=numbers),
            "the counter becomes a plain range",
            stage.place,
        )


def _step(function: Function) -> int | None:
    """Return the step, if the function gives its one int64 of state and adds a fixed number to it."""
    state, ops = function.arguments[0], [op for op in function.ops if op.type != "Identity"]
    if state.dtype != tf.int64 or state.shape.rank != 0 or [op.type for op in ops] != ["AddV2"]:
        return None
    counted, step = map(function.origin, ops[0].inputs)
    if counted is not state or not step.given or step.shape.rank != 0:
        return None
    if list(map(function.origin, function.results)) != [ops[0].outputs[0], state]:
        return None
    return int(step.captured if step.constant is None else step.constant)  # type: ignore[arg-type]

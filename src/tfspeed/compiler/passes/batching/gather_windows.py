"""Gather sliding windows: `slices | window(n) | flat_map(batch(n))` becomes `range | map(gather)`.

tf.data makes a dataset and an iterator for each window. A gather makes neither, and can be batched.
"""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Function, Kind, Source, Stage, Value, edit
from tfspeed.compiler.ir.ops import CHECKED
from tfspeed.compiler.ir.stages import mapped
from tfspeed.compiler.passes.batching.gather_rows import arrays_of
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.refusal import Refusal


def gather_windows(stage: Stage, facts: Facts) -> Proposals:
    if stage.kind is not Kind.FLAT_MAP or (window := stage.source).kind is not Kind.WINDOW:
        return
    arrays, function = arrays_of(window.source), stage.functions["f"]
    size, shift, stride = map(window.number, ("size", "shift", "stride"))
    if len(arrays) != len(function.arguments) or any(array.dtype == tf.variant for array in arrays):
        return
    if not (stacked := _stacked_whole(function, size)):
        return
    if not window.arguments["drop_remainder"] and not any(drops for _, drops in stacked):
        yield Refusal("varying-shape", "its last windows are shorter than the others", stage.place)
        return
    # tf.distribute looks for a list of files to share out among its workers.
    if facts.access.distributed and any(array.dtype == tf.string for array in arrays):
        return
    if (end := min(array.shape[0] for array in arrays) - (size - 1) * stride) < 1:
        return

    # A flat_map does not tell its length, and the reader is to be told no more than before.
    starts = tf.data.Dataset.range(1).flat_map(lambda _: tf.data.Dataset.range(0, end, shift))

    def gather(start: tf.Tensor, *wanted: tf.Tensor) -> list[tf.Tensor]:
        rows = start + np.arange(size, dtype="int64") * stride
        return [tf.gather(array, rows) for array in wanted]

    start = Value(tf.int64, tf.TensorShape([]))
    captured = (Value(arrays[at].dtype, arrays[at].shape, captured=arrays[at]) for at, _ in stacked)
    ops, results = edit.spliced(gather, [start, *captured])
    checked = tuple(op.with_attrs(**{CHECKED: True}) if op.type == "GatherV2" else op for op in ops)
    source = Source(op=Kind.RANGE.op, spec=start.spec, owner=starts)
    new = mapped(source, Function((start,), checked, results), stage.place)
    yield Rewrite(new, "each window is gathered from the arrays at once", stage.place)


def _stacked_whole(function: Function, size: int) -> list[tuple[int, bool]]:
    """Return, for each part of its elements, the window that it stacks and whether it drops a short one.

    Empty unless the function does just that.
    """
    parts: dict[Value, list[tuple[int, bool]]] = {}
    for op in function.ops:
        if op.type in ("Identity", Kind.ZIP.op) and all(value in parts for value in op.inputs):
            parts[op.outputs[0]] = [part for value in op.inputs for part in parts[value]]
        elif op.type == Kind.BATCH.op and op.inputs[0] in function.arguments:
            window, count, drops = op.inputs
            if count.constant != size or drops.constant is None:
                return []
            parts[op.outputs[0]] = [(function.arguments.index(window), bool(drops.constant))]
        else:
            return []
    return parts.get(function.results[0], [])

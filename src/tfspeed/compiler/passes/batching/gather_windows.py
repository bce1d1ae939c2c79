"""Gather sliding windows: `slices | window(n) | flat_map(batch(n))` becomes `range | map(gather)`.

tf.data makes a dataset and an iterator for each column of each window. A gather makes neither, and can be
batched. Rows that are not in arrays come in chunks, and a scan carries over those that a later window needs.
"""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts, may_hide_bad_rows, never_fails
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Kind, Map, Stage, Trait, Value, function_effect
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.ir.stages import ENDLESS, UNKNOWN_LENGTH, after, mapped, stacked_spec, with_function
from tfspeed.compiler.rewriting import row_numbers, runs
from tfspeed.compiler.rewriting.chain import composed
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.rewriting.windows import (
    Windows,
    can_be_stacked,
    of_stacked_windows,
    with_gathered_series,
)
from tfspeed.compiler.vectorize.prepare.unchecked_shapes import UNCHECKED_SHAPE, may_break_its_shape
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal

_CHUNK_ROWS = 256
_SUMMARY = "each window is gathered at once, with no dataset of its own"
_SETTINGS = ("size", "shift", "stride")


def gather_windows(stage: Stage, facts: Facts) -> Proposals:
    flattens = stage.has(Trait.FLATTENS) and not stage.too_large
    if not (flattens or runs.is_editable(stage)):
        return
    if flattens and (inside := with_gathered_series(stage.functions["f"])) is not None:
        yield Rewrite(_of_series(stage, *inside, facts), _SUMMARY, stage.place)
        return
    between, window = list[Stage](), stage.source
    while window.has(Trait.PASSABLE):
        between.insert(0, window)
        window = window.source
    if window.kind is not Kind.WINDOW:
        return
    rows, shape = datasets.flat_specs(window.source.spec), Windows(*map(window.number, _SETTINGS))
    if not can_be_stacked(rows) or len(rows) != len(stage.functions["f"].arguments):
        return
    if (found := of_stacked_windows(stage.functions["f"], rows, shape.size, flattens)) is None:
        return
    if not window.arguments["drop_remainder"] and (between or not found.drops_short):
        yield Refusal("varying-shape", "its last windows are shorter than the others", stage.place)
        return

    # A flat_map does not tell its length, and the reader is to be told no more than before.
    if flattens and any(passed.kind is Kind.ASSERT_CARDINALITY for passed in between):
        return  # To hide its length would hide its error too.
    tells_more = flattens and any(passed.length == ENDLESS for passed in between)
    function, arrays = found.function, row_numbers.arrays_of(window.source, facts)
    if arrays:
        if (end := min(array.shape[0] for array in arrays) - shape.span + 1) < 1:
            return
        starts = tf.data.Dataset.range(0, end, shape.shift)
        result: Stage = row_numbers.source_of(datasets.of_unknown_length(starts) if flattens else starts)
        numbering = trace(lambda first: [first + shape.offsets], [result.spec])
        function = composed([numbering, row_numbers.gathering(arrays, [shape.size]), function])
    elif why := _why_not_in_chunks(window, facts):
        yield why.at(stage.place)
        return
    elif tells_more:
        return
    else:
        is_hidden = flattens and window.length == ENDLESS
        result = _sliding(
            after(window.source, Kind.IGNORE_ERRORS) if is_hidden else window.source, rows, shape
        )
    for passed in between:
        result = passed.reading(result)
    if tells_more:
        result = after(result, Kind.IGNORE_ERRORS)  # Nothing has failed so far. It hides the length.
    if isinstance(stage, Map):
        result = with_function(stage, result, simplify(function))
    elif function.ops or function.results != function.arguments or _is_mapped_next(stage, facts):
        result = mapped(result, simplify(function), stage.place)
    if isinstance(result, Map) and not function_effect(function):
        result = runs.without_reading_ahead(result, stage, facts)
    yield Rewrite(result, _SUMMARY, stage.place)


def _of_series(stage: Stage, function: Function, specs: Sequence[tf.TensorSpec], facts: Facts) -> Stage:
    result = replace(stage, functions={"f": function})
    if not specs or not _is_mapped_next(stage, facts):
        return result
    parts = tuple(Value(spec.dtype, spec.shape) for spec in specs)
    return runs.without_reading_ahead(mapped(result, Function(parts, (), parts), None), stage, facts)


def _is_mapped_next(stage: Stage, facts: Facts) -> bool:
    """Return whether a map follows. It learns the windows' fixed shape only from a map before it."""
    return isinstance(next((s for s in facts.later_stages(stage) if not s.has(Trait.PASSABLE)), None), Map)


def _why_not_in_chunks(window: Stage, facts: Facts) -> Refusal | None:
    later = facts.downstream[window]
    if why := facts.why_not_ahead(window):
        return why
    if may_break_its_shape(window.source):
        return UNCHECKED_SHAPE
    if later.skips_errors:
        return Refusal("ignore-errors", "in a chunk, one bad row would take other windows with it")
    # Windows that slide by one row hold every row, unless there are too few for a single window.
    holds_all = window.number("shift") == window.number("stride") == 1 and window.length != 0
    if may_hide_bad_rows(window) and not holds_all:
        return Refusal("errors", "a chunk would raise the error of a bad row that is in no window")
    # With too few, it gives nothing. A search would notice that, unless other data is mixed in.
    is_mixed = any(len(s.inputs) > 1 and s.kind is not Kind.ZIP for s in facts.later_stages(window))
    if may_hide_bad_rows(window) and window.length == UNKNOWN_LENGTH and is_mixed:
        return Refusal("errors", "a chunk would raise the error of a bad row in too short a stream")
    if later.stops_early and not never_fails(window.source):
        return Refusal("errors", "a chunk could reach a bad row that is never asked for")
    if window.length == ENDLESS and not never_fails(window.source):
        return Refusal("false-length", "in chunks, tf.data would take its windows for endless")
    return None


def _sliding(source: Stage, rows: Sequence[tf.TensorSpec], shape: Windows) -> Stage:
    """Return stages that give the full windows of the source's rows, stacked."""

    def step(first: tf.Tensor, *parts: tf.Tensor) -> list[tf.Tensor]:
        held = [tf.concat(pair, 0) for pair in zip(parts[: len(rows)], parts[len(rows) :], strict=True)]
        count = tf.shape(held[0], tf.int64)[0]
        starts = tf.range(first, tf.maximum(count - shape.span + 1, first), shape.shift)
        following = first + tf.size(starts, tf.int64) * shape.shift
        done, indices = tf.minimum(following, count), starts[:, tf.newaxis] + shape.offsets
        return [following - done, *(each[done:] for each in held), *(tf.gather(h, indices) for h in held)]

    chunk, windows = stacked_spec(tuple(rows)), stacked_spec(tuple(rows), shape.size)
    size = shape.rows_in_a_chunk(rows, _CHUNK_ROWS)
    chunks = after(source, Kind.BATCH, chunk, batch_size=size, drop_remainder=False)
    state = [tf.constant(0, tf.int64), *(tf.zeros([0, *row.shape], row.dtype) for row in rows)]
    scan = after(chunks, Kind.SCAN, stacked_spec(windows), initial_state=state, preserve_cardinality=True)
    function = trace(step, [tf.TensorSpec([], tf.int64), *chunk, *chunk])
    return after(replace(scan, functions={"f": function}), Kind.UNBATCH, windows)

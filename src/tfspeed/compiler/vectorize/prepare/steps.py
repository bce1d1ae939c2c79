"""Rewrite a per-example function into an equivalent one that more batching rules apply to."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tfspeed.compiler.analysis.reuse import reused
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, edit, families
from tfspeed.compiler.ir.ops import memoized
from tfspeed.compiler.vectorize.prepare.bounds_checks import prove_in_bounds
from tfspeed.compiler.vectorize.prepare.boxes import mask_boxes
from tfspeed.compiler.vectorize.prepare.fields import decode_fields
from tfspeed.compiler.vectorize.prepare.holes import mask_holes
from tfspeed.compiler.vectorize.prepare.idioms import collapse_idioms
from tfspeed.compiler.vectorize.prepare.pinned_shapes import hoist_reshapes, pin_shapes
from tfspeed.compiler.vectorize.prepare.seeds import draw_from_seeds
from tfspeed.compiler.vectorize.prepare.unchecked_shapes import forget_unchecked_shapes

# Each takes a simplified function, and returns that same object where it has nothing to do.
_STEPS = (
    forget_unchecked_shapes,
    mask_boxes,
    mask_holes,
    collapse_idioms,
    pin_shapes,
    hoist_reshapes,
    decode_fields,
    draw_from_seeds,
    prove_in_bounds,
)
# These ask nothing of what comes before or after the function.
_STEPS_IN_A_BRANCH = (mask_boxes, mask_holes, collapse_idioms, prove_in_bounds)
# One step clears the way for another, and real maps settle in two or three rounds.
_MOST_ROUNDS = 6


def prepare(function: Function) -> Function:
    return reused("prepare", function, lambda: _prepared(function, _STEPS))


@memoized
def _prepared_branch(branch: Function) -> Function:
    return _prepared(branch, _STEPS_IN_A_BRANCH)


def _in_branches(function: Function) -> Function:
    ops = tuple(
        op.with_bodies(_prepared_branch) if op.type in families.BRANCHES else op for op in function.ops
    )
    return function if ops == function.ops else replace(function, ops=ops)


def _prepared(function: Function, steps: Sequence[Callable[[Function], Function]]) -> Function:
    for _ in range(_MOST_ROUNDS):
        before = function
        for step in (*steps, _in_branches):
            if (changed := step(function)) is not function:
                function = simplify(changed)
        if function is before:
            break
    # A batching rule may tell a shape without the value, and the value's error must outlive that.
    measured = [value for op in function.ops if op.type in families.SHAPE_QUERIES for value in op.inputs]
    return edit.with_errors_kept(function, measured, idle=families.SHAPE_QUERIES)

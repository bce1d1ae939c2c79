"""Check that a pipeline's IR is well formed. Tests run this after each pass, to name the one at fault."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.kinds import Kind, Trait
from tfspeed.compiler.ir.ops import CACHED, Function, Op, Value
from tfspeed.compiler.ir.printer import print_pipeline
from tfspeed.compiler.ir.stages import Batch, Filter, Map, PaddedBatch, Stage, label, stacked_spec, walk
from tfspeed.internals.data.datasets import flat_specs

_Typed = Sequence[Value | tf.TensorSpec]


class MalformedIR(Exception):
    pass


def check_pipeline(root: Stage, after_pass: str) -> None:
    """Raise MalformedIR, with the pipeline's text, if any stage or function breaks a rule of the IR."""
    faults = [f"{label(stage)}: {fault}" for stage in walk(root) for fault in _faults_of_stage(stage)]
    # An added stage that only buffers has the tag of its input, whose elements it gives.
    tags = [s.tag for s in walk(root) if s.tag is not None and s.tag not in (i.tag for i in s.inputs)]
    faults += [f"two stages have the tag {tag}" for tag in set(tags) if tags.count(tag) > 1]
    if faults:
        raise MalformedIR("\n".join([f"After {after_pass}:", *faults, "", print_pipeline(root)]))


def _faults_of_stage(stage: Stage) -> Iterator[str]:
    for function in stage.functions.values():
        yield from _faults_of_function(function)
    own, given = flat_specs(stage.spec), [part for source in stage.inputs for part in flat_specs(source.spec)]
    if isinstance(stage, Map | Filter):
        yield from _mismatch("its function's arguments", stage.function.arguments, given)
        results = own if isinstance(stage, Map) else [tf.TensorSpec([], tf.bool)]
        yield from _mismatch("its function's results", stage.function.results, results)
    if isinstance(stage, Batch) and not isinstance(stage, PaddedBatch):
        yield from _mismatch("its elements", own, stacked_spec(stage.source.spec))
    elif stage.kind is Kind.UNBATCH and stage.inputs:
        yield from _mismatch("its input's elements", given, stacked_spec(stage.spec))
    elif stage.inputs and (isinstance(stage, Filter) or stage.has(Trait.PASSABLE) or stage.kind is Kind.ZIP):
        yield from _mismatch("its elements", own, given)


def _faults_of_function(function: Function) -> Iterator[str]:
    defined, to_come = set(function.arguments), {op.done for op in function.ops}
    for op in function.ops:
        if not all(value.given or value in defined for value in op.inputs):
            yield f"{op.type} uses a value before it is defined"
        if not to_come.isdisjoint(op.after):
            yield f"{op.type} waits for an op that does not come before it"
        if any(value in defined and not value.given for value in op.outputs):
            yield f"{op.type} defines a value again"
        defined.update(op.outputs)
        to_come.discard(op.done)
        yield from _faults_of_call(op)
    if not all(value.given or value in defined for value in function.results):
        yield "a result of a function is not defined"


def _faults_of_call(op: Op) -> Iterator[str]:
    if (CACHED in op.attrs) != (op.cache is not None):
        yield "a look-up has lost its cache or its mark"
    for body in [op.cache.body] if op.cache else op.bodies:
        yield from _faults_of_function(body)
        if op.type in families.BRANCHES | families.CALLS and not op.cache:
            yield from _mismatch(f"the operands of {op.type}", op.body_operands, body.arguments)
            if [value.dtype for value in body.results] != [value.dtype for value in op.outputs]:
                yield f"the results of {op.type} are not those of its function"


def _mismatch(what: str, found: _Typed, expected: _Typed) -> Iterator[str]:
    pairs = zip(found, expected, strict=False)
    # One variant holds a whole ragged or sparse tensor, and its shape tells nothing.
    fits = (
        a.dtype == b.dtype and (a.dtype == tf.variant or a.shape.is_compatible_with(b.shape))
        for a, b in pairs
    )
    if len(found) != len(expected) or not all(fits):
        ours, theirs = (", ".join(f"{v.dtype.name}{v.shape}" for v in values) for values in (found, expected))
        yield f"{what} are {ours}, where {theirs} is expected"

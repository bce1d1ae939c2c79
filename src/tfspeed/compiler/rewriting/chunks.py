"""Group elements into chunks that the user did not ask for, and take those apart again."""

from collections.abc import Callable

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Kind, Stage, Value, walk
from tfspeed.compiler.ir.stages import after, mapped, stacked_spec
from tfspeed.compiler.rewriting import chain as chains
from tfspeed.compiler.vectorize.prepare import unchecked_shapes
from tfspeed.compiler.vectorize.ragged import layout, packed
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal


def of(source: Stage, size: int) -> Stage:
    return after(source, Kind.BATCH, stacked_spec(source.spec), batch_size=size, drop_remainder=False)


def taken_apart(chunks: Stage, like: Stage) -> Stage:
    """Return the elements of chunks in which each row is packed. They are those of the stage `like`."""
    _, unpack = packed.packing_of(datasets.flat_specs(like.spec))
    if not unpack.ops:
        return after(chunks, Kind.UNBATCH, like.spec)
    singly = after(chunks, Kind.UNBATCH, tuple(value.spec for value in unpack.arguments))
    return mapped(singly, unpack, like.place, like.spec)


def why_not(stage: Stage, facts: Facts, may_pack: Callable[[Value], bool]) -> Refusal | None:
    """Return a refusal if the stage's elements must not be made in chunks."""
    later = facts.downstream[stage]
    parts = datasets.flat_specs(stage.spec)
    if not all(layout.is_dense(v) or may_pack(v) for v in (Value(p.dtype, p.shape) for p in parts)):
        return Refusal("varying-shape", "its elements may differ in shape, and cannot be stacked")
    if any(0 in part.shape for part in parts):
        # TensorFlow 2.18 crashes when it takes such a batch apart.
        return Refusal("empty-part", "a part of its elements has no values, and cannot be unbatched")
    if unchecked_shapes.may_not_stack(stage, facts):
        return unchecked_shapes.UNCHECKED_SHAPE
    if refusal := facts.why_not_ahead(stage):
        return refusal
    if later.skips_errors:
        return Refusal("ignore-errors", "in a chunk, one bad example would take the others with it")
    fallible = any(chains.any_can_fail(f.ops) for earlier in walk(stage) for f in earlier.functions.values())
    if fallible and later.stops_early:
        return Refusal("errors", "a chunk could reach a bad example that is never asked for")
    if fallible and later.batch is None and not facts.access.direct:
        reason = "it can fail, and the dataset is not finished: optimize it after its batch"
        return Refusal("not-batched", reason)
    return None

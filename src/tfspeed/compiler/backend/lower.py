"""Turn stages back into a Dataset that carries on from the user's state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis import fusions
from tfspeed.compiler.analysis.facts import may_fail
from tfspeed.compiler.analysis.generators import FETCH
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.fetching import spelled_out
from tfspeed.compiler.backend.write import write
from tfspeed.compiler.frontend.lift import Lifted
from tfspeed.compiler.ir import Function, Kind, Opaque, Shuffle, Source, Stage, families, walk
from tfspeed.compiler.ir.stages import ENDLESS, UNKNOWN_LENGTH
from tfspeed.internals.data import datasets
from tfspeed.internals.data.dataset_kinds import HIDDEN
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory

# Lengths of -1 and -2 stand for "endless" and "unknown".
_SURPLUS = 3
_MOST_SERIALIZED_BYTES = 1 << 30


def lower_checked(root: Stage, lifted: Lifted, allocator: Allocator) -> tf.data.Dataset:
    """Return a rewritten pipeline as a dataset, or raise a Refusal. Building it reads nothing."""
    rebuilt = (stage for stage in walk(root) if stage not in lifted.written)
    if any(_needs_serializing(stage) and too_large_to_serialize(stage, lifted) for stage in rebuilt):
        reason = "taking over the state of a shuffle or cache would copy the arrays before it"
        raise Refusal("too-large", reason)
    dataset = lower(root, lifted.written, allocator)
    if int(dataset.cardinality()) != lifted.root.length:
        raise Refusal("differs", "the rewritten dataset reports another length")
    return dataset


def too_large_to_serialize(stage: Stage, lifted: Lifted) -> bool:
    written = next(other for other in lifted.written if other.owner is stage.owner)
    sources = (source.owner for source in walk(written) if isinstance(source, Source))
    tensors = [tensor for source in sources for tensor in datasets.source_tensors(source)]
    size = sum(t.shape.num_elements() * t.dtype.size for t in tensors if tf.is_tensor(t))
    return bool(size > min(_MOST_SERIALIZED_BYTES, memory.available() // 8))


def lower(
    stage: Stage, written: Mapping[Stage, tf.data.Dataset], allocator: Allocator | None = None
) -> tf.data.Dataset:
    """Return the stage as a dataset. The stages in `written` are the user's own datasets, as they are."""
    allocator = allocator or Allocator()
    if stage in written:
        return written[stage]
    if isinstance(stage, Source | Opaque):
        return stage.owner
    if (replayed := allocator.replayed(stage)) is not None:
        return replayed
    inputs = []
    for source in stage.inputs:
        inputs.append(lower(source, written, allocator))
    if _must_not_fuse(stage, written):
        # A stage that drops nothing keeps the two apart.
        arguments = {"count": datasets.PRACTICALLY_ENDLESS}
        inputs = [datasets.build(Kind.TAKE.op, inputs, stage.spec, arguments, {})]
    dataset = build(stage.with_arguments(**_hidden_arguments(stage)), inputs, allocator.bind)
    if stage.length not in (UNKNOWN_LENGTH, int(dataset.cardinality())):
        if any(map(_only_seems_endless, walk(stage))):
            reason = "this mixture ends but is said to be endless, so a rewrite would get a wrong length"
            raise Refusal("false-length", reason)
        if not may_fail(stage):
            return _asserted(dataset, stage.length)
        # tf.distribute shares record files out among its workers only through the stages that it expects.
        return (_asserted_once if any(map(_reads_records, walk(stage))) else _declared)(dataset, stage.length)
    return dataset


def _reads_records(stage: Stage) -> bool:
    inner = (op.type for op in stage.all_ops())
    return not families.RECORD_READERS.isdisjoint((stage.op, *inner))


def _must_not_fuse(repeat: Stage, written: Mapping[Stage, tf.data.Dataset]) -> bool:
    """Return whether a rewrite has brought a shuffle and a repeat together, where their fusion would show."""
    if not fusions.fuses_with_shuffle(repeat):
        return False
    if any(stage.owner is repeat.owner and fusions.fuses_with_shuffle(stage) for stage in written):
        return False
    return fusions.changes_data(repeat) or may_fail(repeat)


def _only_seems_endless(stage: Stage) -> bool:
    """Return whether the stage is a mixture that ends, although its cardinality is infinite."""
    # tf.data calls a mixture endless if any of its parts is.
    if stage.kind is not Kind.DIRECTED_INTERLEAVE or stage.length != ENDLESS or not stage.inputs:
        return False
    needed = stage.inputs if stage.arguments["stop_on_empty_dataset"] else stage.inputs[:1]
    return any(source.length != ENDLESS for source in needed)


def build(
    stage: Stage, inputs: Sequence[tf.data.Dataset], bind: Callable[[Function], Function] = lambda f: f
) -> tf.data.Dataset:
    """Return one stage as a dataset that reads `inputs`, with none of the state of the user's."""
    if FETCH in stage.arguments:
        for plain in spelled_out(stage):
            inputs = [build(plain, inputs, bind)]
        return inputs[0]
    functions = {name: write(bind(f), stage.direct) for name, f in stage.functions.items()}
    return datasets.build(stage.op, inputs, stage.spec, stage.arguments, functions, stage.name)


def _shares_state(stage: Stage) -> bool:
    """Return whether a rebuilt stage is right only with the very state of the user's object."""
    if isinstance(stage, Shuffle):
        return stage.keeps_state
    return stage.kind is Kind.CACHE and stage.arguments["filename"] == ""


def _needs_serializing(stage: Stage) -> bool:
    has_hidden = any(value is HIDDEN for value in stage.arguments.values())
    return stage.owner is not None and (has_hidden or _shares_state(stage))


def _hidden_arguments(stage: Stage) -> dict[str, Any]:
    if not _needs_serializing(stage):
        return {}
    found = datasets.hidden_arguments(stage.owner, stage.op)
    wanted = [name for name, value in stage.arguments.items() if value is HIDDEN]
    if _shares_state(stage):
        wanted.append("seed_generator" if isinstance(stage, Shuffle) else "cache")
    return {name: found[name] for name in wanted}


def _asserted(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    return _then(dataset, Kind.ASSERT_CARDINALITY, cardinality=length)


def _asserted_once(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Return the dataset with this cardinality. A shorter epoch raises one error, and then ends."""
    # A zip lets go of an input that has reached its end, with or without an error.
    return _then(_asserted(dataset, length), Kind.ZIP)


def _declared(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Return the dataset with this cardinality, and no error for an epoch that is shorter.

    An epoch is shorter where the reader has read on after an error. `assert_cardinality` would then fail at
    its end, and again at every later call.
    """
    # Only empty datasets are added, whose lengths tf.data gets wrong in just the way that is needed.
    empty = datasets.without_elements(dataset.element_spec)
    said_endless = _then(_then(empty, Kind.IGNORE_ERRORS), Kind.REPEAT, count=-1)
    endless = _joined(dataset, said_endless)
    if length == tf.data.INFINITE_CARDINALITY:
        return endless
    # To take no more than `length` would leave the end unread, with its errors and a cache's last step.
    too_long = _then(endless, Kind.TAKE, count=length + _SURPLUS)
    return _joined(too_long, _then(_asserted(empty, -_SURPLUS), Kind.TAKE, count=0))


def _then(dataset: tf.data.Dataset, kind: Kind, **arguments: int) -> tf.data.Dataset:
    return datasets.build(kind.op, [dataset], dataset.element_spec, arguments, {})


def _joined(first: tf.data.Dataset, second: tf.data.Dataset) -> tf.data.Dataset:
    return datasets.build(Kind.CONCATENATE.op, [first, second], first.element_spec, {}, {})

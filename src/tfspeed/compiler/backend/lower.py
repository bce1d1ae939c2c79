"""Turn stages back into a Dataset that carries on from the user's state."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis import fusions
from tfspeed.compiler.analysis.facts import may_fail
from tfspeed.compiler.backend.declared_length import asserted, declared
from tfspeed.compiler.backend.emit import define
from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.stages import ENDLESS, UNKNOWN_LENGTH, Opaque, Shuffle, Source, Stage, walk
from tfspeed.internals.data import datasets
from tfspeed.internals.data.dataset_kinds import ASK
from tfspeed.refusal import Refusal
from tfspeed.runtime.cache.store import unsealed

_ALL = 1 << 62


def lower(stage: Stage, written: Mapping[Stage, tf.data.Dataset]) -> tf.data.Dataset:
    if stage in written:
        return written[stage]
    if isinstance(stage, Source | Opaque):
        return stage.owner
    inputs = []
    for source in stage.inputs:
        inputs.append(lower(source, written))
    if _must_not_fuse(stage, written):
        inputs = [datasets.build(Kind.TAKE.op, inputs, stage.spec, {"count": _ALL}, {})]  # keeps them apart
    dataset = build(stage.with_arguments(**_hidden_arguments(stage)), inputs)
    if stage.length not in (UNKNOWN_LENGTH, int(dataset.cardinality())):
        if any(map(_only_seems_endless, walk(stage))):
            raise Refusal(
                "false-length", "a mixture that ends is said to be endless, so no length can be kept"
            )
        # tf.distribute shares record files out among its workers only through the stages that it expects.
        shorter = may_fail(stage) and not any(map(_reads_records, walk(stage)))
        return (declared if shorter else asserted)(dataset, stage.length)
    return dataset


def _reads_records(stage: Stage) -> bool:
    inner = (op.type for function in stage.functions.values() for op in function.all_ops())
    return not families.RECORD_READERS.isdisjoint((stage.op, *inner))


def _must_not_fuse(repeat: Stage, written: Mapping[Stage, tf.data.Dataset]) -> bool:
    """Whether a rewrite has brought a shuffle and a repeat together, where their fusion would show."""
    if not fusions.fuses_with_shuffle(repeat):
        return False
    if any(stage.owner is repeat.owner and fusions.fuses_with_shuffle(stage) for stage in written):
        return False
    return fusions.changes_orders(repeat) or fusions.shows_reading_ahead(repeat) or may_fail(repeat)


def _only_seems_endless(stage: Stage) -> bool:
    """tf.data calls a mixture endless if any of its parts is."""
    if stage.kind is not Kind.DIRECTED_INTERLEAVE or stage.length != ENDLESS or not stage.inputs:
        return False
    needed = stage.inputs if stage.arguments["stop_on_empty_dataset"] else stage.inputs[:1]
    return any(source.length != ENDLESS for source in needed)


def build(stage: Stage, inputs: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    functions = {name: define(unsealed(f), stage.direct) for name, f in stage.functions.items()}
    return datasets.build(stage.op, inputs, stage.spec, stage.arguments, functions, stage.name)


def shares_state(stage: Stage) -> bool:
    """Whether a rebuilt stage is right only with the very state of the user's object."""
    if isinstance(stage, Shuffle):
        return stage.keeps_state
    return stage.kind is Kind.CACHE and stage.arguments["filename"] == ""


def needs_serializing(stage: Stage) -> bool:
    return stage.owner is not None and (
        shares_state(stage) or any(v is ASK for v in stage.arguments.values())
    )


def _hidden_arguments(stage: Stage) -> dict[str, Any]:
    if not needs_serializing(stage):
        return {}
    found = datasets.hidden_arguments(stage.owner, stage.op)
    wanted = [name for name, value in stage.arguments.items() if value is ASK]
    if shares_state(stage):
        wanted.append("seed_generator" if isinstance(stage, Shuffle) else "cache")
    return {name: found[name] for name in wanted}

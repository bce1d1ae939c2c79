"""Read record files in the background, in the same order: `interleave(read)` gets parallel calls.

A list of files that is read one after the other is an interleave with a cycle of one.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Kind, Source, Stage, families, function_effect, walk
from tfspeed.compiler.ir.kinds import kind_of
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.data import datasets
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal

_RECORDS_AHEAD = 64
IN_LINE = "in_line"  # marks a stage whose thread `read-in-line` has taken away


def parallel_read(stage: Stage, facts: Facts) -> Proposals:
    if stage.kind not in (Kind.FLAT_MAP, Kind.INTERLEAVE) or not reads_slowly(stage):
        return
    if stage.arguments.get(IN_LINE):
        return
    if why := why_not_in_parallel(stage, facts):
        yield why.at(stage.place)
    elif stage.kind is Kind.INTERLEAVE and stage.number("cycle_length") < 0:
        reason = "without a cycle_length, a parallel interleave picks another one, and so another order"
        yield Refusal("cycle-length", reason, stage.place)
    else:
        summary = "files are read in the background, in order"
        yield Rewrite(as_parallel_interleave(stage), summary, stage.place)


def reads_slowly(stage: Stage) -> bool:
    """Return whether the stage's files are slow enough to be worth reading in the background."""
    # A plain record from a local file takes less time to read than to hand from one thread to another.
    ops = list(stage.functions["f"].all_ops())
    if not any(op.type in families.RECORD_READERS for op in ops):
        return False
    works = any(kind_of(op.type) in (Kind.MAP, Kind.FILTER, Kind.CSV, Kind.CSV_V1) for op in ops)
    return works or waits_for_its_files(stage)


def waits_for_its_files(stage: Stage) -> bool:
    """Return whether the stage's files are compressed or remote."""
    readers = (op for op in stage.all_ops() if op.type in families.RECORD_READERS)
    types = (op.inputs[graphs.operand_groups(op.type, op.attrs)["compression_type"]][0] for op in readers)
    compressed = any(given.constant is None or given.constant.item() for given in types)
    return compressed or any(map(_names_remote_files, walk(stage)))


def _names_remote_files(stage: Stage) -> bool:
    lists = datasets.file_names(stage.owner) if isinstance(stage, Source) else ()
    names = (name for tensor in lists for name in tf.reshape(tensor, [-1])[:1].numpy())
    return any(b"://" in name and not name.startswith(b"file://") for name in names)


def why_not_in_parallel(stage: Stage, facts: Facts) -> Refusal | None:
    if refusal := facts.why_not_ahead(stage):
        return refusal
    if function_effect(stage.functions["f"]):
        return Refusal("not-pure", "the files would take their draws in another order")
    if facts.downstream[stage].skips_errors:
        reason = "after a bad record, the files could take their turns in another order"
        return Refusal("ignore-errors", reason)
    return None


def as_parallel_interleave(stage: Stage) -> Stage:
    arguments = {
        "cycle_length": 1,
        "block_length": 1,
        "buffer_output_elements": _RECORDS_AHEAD,
        "prefetch_input_elements": 1,
        "num_parallel_calls": tf.data.AUTOTUNE,
        **stage.arguments,
        "deterministic": "true",
    }
    return replace(stage, op=Kind.PARALLEL_INTERLEAVE.op, arguments=arguments)

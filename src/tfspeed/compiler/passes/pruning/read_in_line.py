"""Read a table without a thread in between: `parallel_interleave(csv, 1)` becomes `flat_map(csv)`.

`make_csv_dataset` hands every row from one thread to another, which takes longer than parsing it.
"""

from dataclasses import replace

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Kind, Stage, function_effect
from tfspeed.compiler.passes.concurrency.parallel_read import IN_LINE, waits_for_its_files
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.data import datasets

_MOST_COLUMNS = 64  # With more, parsing on another core can outweigh handing the row over.
_READING = (Kind.CSV.op, Kind.CSV_V1.op, Kind.IGNORE_ERRORS.op, "Identity")


def read_in_line(stage: Stage, facts: Facts) -> Proposals:
    # With one file at a time there is only one order. tf.distribute looks for this stage to share out files.
    if stage.kind is not Kind.LEGACY_PARALLEL_INTERLEAVE or facts.access.distributed:
        return
    function = stage.functions["f"]
    if stage.number("cycle_length") != 1 or len(datasets.flat_specs(stage.spec)) > _MOST_COLUMNS:
        return
    if function_effect(function) or facts.effects[stage.source] or waits_for_its_files(stage):
        return
    if {op.type for op in function.ops}.issubset(_READING) and not facts.downstream[stage].skips_errors:
        new = replace(stage, op=Kind.FLAT_MAP.op, arguments={IN_LINE: True})
        yield Rewrite(new, "its rows are parsed by the thread that takes them", stage.place)

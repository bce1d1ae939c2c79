"""Do not make what a later map ignores: `map(x -> (f(x), g(x))) | map((a, b) -> a)` becomes `map(f)`.

Work that can fail is still done, since its error is part of what the pipeline gives.
"""

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Map, Stage, can_fail, edit, place_of_op
from tfspeed.compiler.ir.effects import must_run
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.refusal import Refusal


def drop_unused(stage: Stage, facts: Facts) -> Proposals:
    if not isinstance(stage, Map):
        return
    own = stage.function
    if all(value in own.consumers or value in own.results for value in own.arguments):
        return
    if len(stages := runs.maps_up_to(stage, runs.is_passable)) < 2:
        return
    run = runs.run_of(stages)
    ops = run.function.ops
    written = {op.done: op for earlier in stages for f in earlier.functions.values() for op in f.ops}
    roots = (op for op in ops if op.done in written and must_run(op))
    wanted = edit.ancestry(ops, roots, run.function.results)
    kept = [op for op in ops if op not in wanted and op.done in written]
    if runs.bytes_made(kept) >= runs.HEAVY_BYTES:
        op = max(filter(can_fail, kept), key=lambda op: runs.bytes_made([op]))
        reason = f"nothing uses the result of {op.type}, but it could fail"
        yield Refusal("errors", reason, place_of_op(op) or run.place)
    dropped = [written[done] for done in written.keys() - {op.done for op in ops}]
    if runs.bytes_made(dropped) >= runs.HEAVY_BYTES:
        summary = "results that a later map ignores are not made"
        yield Rewrite(runs.to_stages(run, facts), summary, run.place)

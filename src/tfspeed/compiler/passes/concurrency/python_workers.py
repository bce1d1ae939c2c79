"""Take a Python loader out from under the GIL: `map(py(f))` becomes `parallel_map(py(f in a process))`."""

from dataclasses import replace

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Map, Op, Stage, edit, function_effect
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER
from tfspeed.compiler.ir.ops import WorkerPool
from tfspeed.compiler.ir.stages import in_parallel
from tfspeed.compiler.passes.concurrency.parallel_map import parallel_map
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.refusal import Refusal


def python_workers(stage: Stage, facts: Facts) -> Proposals:
    if not isinstance(stage, Map):
        return
    calls = [op for op in stage.all_ops() if op.loader and not (op.loader.is_generator or op.allocation)]
    if not (loaders := [op.loader for op in calls if op.loader]):
        return
    place, workers = loaders[0].place, facts.target.workers
    if not stage.parallel and (refusal := facts.why_not_ahead(stage)):
        yield refusal.at(place)
        return
    if facts.downstream[stage].skips_errors and any(loader.draws for loader in loaders):
        yield Refusal(
            "ignore-errors", "with ignore_errors, a worker's failure would silently drop an example", place
        )
        return

    def in_workers(op: Op) -> Op:
        return replace(op, allocation=WorkerPool()) if op in calls else op

    new: Stage = replace(stage, functions={"f": edit.with_each_op(stage.function, in_workers)})
    summary = f"Python runs in {workers} worker processes, in order"
    if not function_effect(stage.function) & DRAWS_IN_ORDER or stage.parallel:
        # The autotuner would not give a thread to each worker, as it sees no work in a thread that waits.
        new = (new if stage.parallel else in_parallel(new)).with_arguments(num_parallel_calls=workers)
        yield Rewrite(new, summary, place)
        return
    own = replace(facts, downstream={new: facts.downstream[stage]}, effects={new: facts.effects[stage]})
    for proposal in parallel_map(new, own):
        yield Rewrite(proposal.new, summary, place) if isinstance(proposal, Rewrite) else proposal

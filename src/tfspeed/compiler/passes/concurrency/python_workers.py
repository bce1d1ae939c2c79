"""Take a Python loader out from under the GIL: `map(py(f))` becomes `parallel_map(py(f in a process))`."""

from dataclasses import replace

from tfspeed.autotune.loaders import calls
from tfspeed.autotune.loaders.calls import Loader
from tfspeed.compiler.analysis.effects import DRAWS_IN_ORDER, function_effect
from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import edit
from tfspeed.compiler.ir.ops import REPEATABLE, Op
from tfspeed.compiler.ir.stages import Map, Stage, in_parallel
from tfspeed.compiler.passes.concurrency.parallel_map import parallel_map
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.graph import python_calls
from tfspeed.refusal import Refusal
from tfspeed.runtime.loaders.workers import Workers, worker_count


def python_workers(stage: Stage, facts: Facts) -> Proposals:
    if not isinstance(stage, Map):
        return
    found = (calls.loader_of(op) for op in stage.function.all_ops())
    if not (loaders := [one for one in found if one and not one.workers and not one.call.is_generator]):
        return
    place = loaders[0].call.place
    if not stage.parallel and (refusal := facts.why_not_ahead(stage)):
        yield refusal.at(place)
        return
    if facts.downstream[stage].skips_errors and any(loader.examination.draws for loader in loaders):
        yield Refusal("ignore-errors", "an error that only a worker has would drop an example unseen", place)
        return

    def in_workers(op: Op) -> Op:
        loader = calls.loader_of(op)
        return _in_workers(op, loader, facts.access.memory) if loader and loader in loaders else op

    new: Stage = replace(stage, functions={"f": edit.with_each_op(stage.function, in_workers)})
    summary = f"Python runs in {worker_count()} worker processes, in order"
    if not function_effect(stage.function) & DRAWS_IN_ORDER or stage.parallel:
        # The autotuner would not give a thread to each worker, as it sees no work in a thread that waits.
        new = (new if stage.parallel else in_parallel(new)).with_arguments(num_parallel_calls=worker_count())
        yield Rewrite(new, summary, place)
        return
    own = replace(facts, downstream={new: facts.downstream[stage]}, effects={new: facts.effects[stage]})
    for proposal in parallel_map(new, own):
        yield Rewrite(proposal.new, summary, place) if isinstance(proposal, Rewrite) else proposal


def _in_workers(op: Op, loader: Loader, budget_bytes: int | None) -> Op:
    """No process starts before the candidate is checked."""
    token, examination = loader.call.token, loader.examination
    workers = Workers(loader.call.code, examination.samples, examination.draws, budget_bytes)
    probed = replace(loader, workers=workers).probed_as(token, workers, examination.with_equal_draws(workers))
    called = op.with_attrs(token=python_calls.register_beside(token, workers))
    return calls.marked(called, probed, op.attr(REPEATABLE))

"""Tell whether a stage gives the same elements again, so that a cache would ever be hit, and how often."""

import math
from dataclasses import dataclass

from tfspeed.compiler.analysis.barriers import is_cache
from tfspeed.compiler.analysis.facts import Facts, own_effect
from tfspeed.compiler.ir import Effect, Filter, Kind, Map, Shuffle, Stage, Trait
from tfspeed.compiler.ir.stages import ENDLESS
from tfspeed.refusal import Refusal


@dataclass(frozen=True)
class Recurrence:
    why_not: Refusal | None = None
    in_order: bool = True


def recurrence(stage: Stage) -> Recurrence:
    if is_cache(stage):
        return Recurrence()
    if stage.kind is Kind.DIRECTED_INTERLEAVE:
        return Recurrence(next(filter(None, (recurrence(s).why_not for s in stage.inputs[1:])), None), False)
    inputs = [recurrence(source) for source in stage.inputs]
    effect = own_effect(stage) if stage.kind is not Kind.REPEAT else Effect.PURE
    if why := next(filter(None, (found.why_not for found in inputs)), None):
        return Recurrence(why)
    # The shuffle inside an interleave's function changes the order of records, not the records.
    reorders = effect is Effect.RANDOM and "f" in stage.functions and not isinstance(stage, Map)
    generates = any(op.type == Kind.GENERATOR.op for op in stage.all_ops())
    if generates or effect & (Effect.PYTHON | Effect.UNKNOWN):
        reason = "it comes after Python code or an unknown stage, which may give new data"
        return Recurrence(Refusal("python", reason))
    if (effect and not reorders) or stage.kind is Kind.RANDOM:
        return Recurrence(Refusal("not-repeatable", "it comes after random draws or changing state"))
    in_order = all(found.in_order for found in inputs) and not reorders
    if isinstance(stage, Shuffle):
        return Recurrence(None, in_order and not stage.arguments["reshuffle_each_iteration"])
    if isinstance(stage, Map | Filter) or stage.has(Trait.ONE_BY_ONE):
        return Recurrence(None, in_order and stage.kind is not Kind.SHUFFLE_AND_REPEAT)
    if not in_order and not _zips_same_order(stage):
        reason = "it works on examples that a shuffle puts together anew each epoch"
        return Recurrence(Refusal("reshuffled", reason))
    if stage.length == ENDLESS and stage.kind is not Kind.ZIP:
        return Recurrence(Refusal("endless", "the data never ends, and never comes round again"))
    return Recurrence(None, in_order)


def _zips_same_order(stage: Stage) -> bool:
    """Return whether it zips branches that are shuffled with the same seed."""
    # Images and labels are often shuffled apart, with one seed.
    if stage.kind is not Kind.ZIP:
        return False
    seeds = set()
    for branch in stage.inputs:
        while isinstance(branch, Map):
            branch = branch.source
        seeded = isinstance(branch, Shuffle) and branch.number("seed")
        seeds.add(
            tuple(branch.number(name) for name in ("seed", "seed2", "buffer_size")) if seeded else id(branch)
        )
    return len(seeds) == 1


def reads_of_each(stage: Stage, facts: Facts, distinct: float | None) -> float:
    """Return how often the job is expected to ask for each of the stage's distinct elements."""
    times, examples = _repeats_before(stage), facts.access.steps
    for consumer in facts.later_stages(stage):
        if is_cache(consumer):
            return times
        times *= _repeats(consumer)
        if examples is not None and "batch_size" in consumer.arguments:
            examples *= consumer.number("batch_size")
    epochs = math.inf if facts.access.epochs is None else facts.access.epochs
    return min(times * epochs, examples / distinct if examples is not None and distinct else math.inf)


def _repeats_before(stage: Stage) -> float:
    return _repeats(stage) * min(map(_repeats_before, stage.inputs), default=1)


def _repeats(stage: Stage) -> float:
    if not stage.has(Trait.REPEATS):
        return 1
    return math.inf if stage.number("count") < 0 else stage.number("count")

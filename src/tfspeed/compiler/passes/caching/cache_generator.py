"""Replay a generator that gives the same in every epoch: `generator` becomes `recording | unbatch`."""

from dataclasses import replace

from tfspeed.compiler.analysis.access_pattern import ASSUMED_EPOCHS
from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.analysis.generators import generator_of
from tfspeed.compiler.ir import Kind, Op, Stage, Trait, edit
from tfspeed.compiler.ir.ops import LIVE_EPOCHS, Replay
from tfspeed.compiler.ir.stages import ENDLESS, after, stacked_spec
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal

_MOST_EPOCHS_TIMED = 32


def cache_generator(stage: Stage, facts: Facts) -> Proposals:
    if not facts.access.cache or (generator := generator_of(stage)) is None or generator.loader is None:
        return
    place, epochs = generator.loader.place, _whole_epochs(stage, facts)
    if generator.loader.draws:
        yield Refusal("random", "the generator draws random numbers", place)
    elif facts.downstream[stage].skips_errors:
        yield Refusal("ignore-errors", "the generator could not go on after a bad element", place)
    elif epochs <= LIVE_EPOCHS:
        reason = f"replaying starts only after {LIVE_EPOCHS} whole epochs, and the job has no more"
        yield Refusal("read-once", reason, place)
    else:
        summary = "the generator is replayed from memory, if it fits and two whole epochs agree"
        yield Rewrite(_replayed(stage, generator, epochs), summary, place)


def _whole_epochs(stage: Stage, facts: Facts) -> int:
    """Return how often the stage is expected to be read to its end."""
    epochs = 1.0
    for later in facts.later_stages(stage):
        if later.has(Trait.CACHES) or later.kind in (Kind.TAKE, Kind.TAKE_WHILE):
            return int(epochs)
        if later.kind is Kind.REPEAT:
            epochs *= ASSUMED_EPOCHS if later.length == ENDLESS else max(later.number("count"), 1)
    # A reader that counts steps, with no repeat, has most likely been given an endless generator.
    if epochs == 1 and facts.access.steps is not None:
        return 0
    return int(min(epochs * (facts.access.epochs or ASSUMED_EPOCHS), _MOST_EPOCHS_TIMED))


def _replayed(stage: Stage, generator: Op, epochs: int) -> Stage:
    # TensorFlow 2.18 crashes when it unbatches empty arrays, and an open size may be zero.
    in_chunks = all(part.shape.num_elements() for part in datasets.flat_specs(stage.spec))
    recorded = replace(generator, allocation=Replay(epochs, in_chunks))
    function = edit.with_each_op(stage.functions["f"], lambda op: recorded if op is generator else op)
    new = replace(stage, functions={"f": function})
    return after(replace(new, spec=stacked_spec(stage.spec)), Kind.UNBATCH, stage.spec) if in_chunks else new

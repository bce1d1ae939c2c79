"""Hand on whichever example is ready: files are interleaved, and parallel maps do not wait for a slow call.

Only under `allow="reorder"`, and only where each epoch still has the same examples.
"""

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Batch, Filter, Kind, Map, Stage, Trait, families, function_effect, walk
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, OBSERVABLE
from tfspeed.compiler.ir.stages import ENDLESS
from tfspeed.compiler.passes.concurrency import parallel_read
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.refusal import Refusal

_FILES_AT_ONCE = 4
# The time that these take varies from one example to the next.
_UNEVEN = families.FILE_READS | families.names(
    "DecodeJpeg DecodeAndCropJpeg DecodePng DecodeImage DecodeGif DecodeWav DecodeCompressed"
)
_ROW_BY_ROW = (
    families.ELEMENTWISE | families.STRING_UNARY | families.names("ParseExampleV2 DecodeCSV DecodeRaw")
)


def reorder(stage: Stage, facts: Facts) -> Proposals:
    if "reorder" not in facts.access.allow or stage.arguments.get("deterministic") == "false":
        return
    if isinstance(stage, Map) and stage.parallel and any(op.type in _UNEVEN for op in stage.all_ops()):
        why = _why_not(stage, facts)
        new, summary = (
            stage.with_arguments(deterministic="false"),
            "examples pass as they are ready, so a slow one holds up no other",
        )
    elif stage.has(Trait.FLATTENS) and parallel_read.reads_slowly(stage):
        why = parallel_read.why_not_in_parallel(stage, facts) or _why_not(stage, facts)
        new = parallel_read.as_parallel_interleave(stage).with_arguments(deterministic="false")
        summary = "several files are read at once, in any order"
        if new.number("cycle_length") == 1:
            # A probe makes every stage deterministic, but the verifier must know of this other order.
            new = new.with_arguments(
                cycle_length=_FILES_AT_ONCE, num_parallel_calls=tf.data.AUTOTUNE, reorders=True
            )
    else:
        return
    yield why.at(stage.place) if why else Rewrite(new, summary, stage.place)


def _why_not(stage: Stage, facts: Facts) -> Refusal | None:
    repeats = any(earlier.has(Trait.REPEATS) for earlier in walk(stage))
    if repeats or stage.length == ENDLESS:
        return Refusal("epochs", "it comes after a repeat, so an example could slip into another epoch")
    regrouped = False  # whether the elements are by now batches of other examples than before
    for later in (stage, *facts.later_stages(stage)):
        if any(function_effect(f) & (DRAWS_IN_ORDER | OBSERVABLE) for f in later.functions.values()):
            return Refusal(
                "order", "in another order, examples would get other seeded random numbers or variable values"
            )
        if later is not stage and not _keeps_the_examples(later, regrouped):
            return Refusal("selects", "a later stage would pick or combine other examples")
        groups = isinstance(later, Batch) or later.kind is Kind.REBATCH
        regrouped = groups or (regrouped and later.kind is not Kind.UNBATCH)
    if facts.downstream[stage].stops_early or facts.access.distributed:
        return Refusal("selects", "only some of the examples are read, and another order would pick others")
    return None


def _keeps_the_examples(stage: Stage, regrouped: bool) -> bool:
    if isinstance(stage, Map):
        # A map that we have batched treats each example on its own.
        by_row = stage.owner is None or all(op.type in _ROW_BY_ROW for op in stage.function.ops)
        return by_row or not regrouped
    if isinstance(stage, Filter) or stage.kind is Kind.IGNORE_ERRORS:
        return not regrouped
    if type(stage) is Batch or stage.kind is Kind.REBATCH:
        length = stage.source.length
        whole = length == ENDLESS or (isinstance(stage, Batch) and length >= 0 and length % stage.size == 0)
        return whole or not stage.arguments["drop_remainder"]
    return stage.has(Trait.ANY_ORDER)

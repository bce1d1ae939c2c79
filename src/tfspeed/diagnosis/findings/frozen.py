"""Find randomness before a cache, which repeats its first epoch for ever."""

from collections.abc import Iterator

from tfspeed.compiler.analysis.barriers import is_cache
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.ops import Op
from tfspeed.compiler.ir.places import place_of_op
from tfspeed.compiler.ir.stages import Map, Stage, label, walk
from tfspeed.diagnosis.findings import dataflow
from tfspeed.diagnosis.findings.subject import Examined, finding, is_reshuffle, line_that_made, mention
from tfspeed.report.entries import Finding


def _caches(pipeline: Examined) -> Iterator[Stage]:
    """Yield the caches that a training reads more than once. Validation data is meant to be fixed."""
    return (
        stage
        for stage in walk(pipeline.root)
        if pipeline.trains and is_cache(stage) and pipeline.is_read_again(stage)
    )


def _since_last_cache(cache: Stage) -> Iterator[Stage]:
    for source in cache.inputs:
        if not is_cache(source):
            yield source
            yield from _since_last_cache(source)


def frozen_augmentation(pipeline: Examined) -> Iterator[Finding]:
    for cache in _caches(pipeline):
        for stage in _since_last_cache(cache):
            if isinstance(stage, Map) and (draw := _augmenting_draw(stage)) is not None:
                yield finding(
                    "frozen-augmentation",
                    "wrong",
                    pipeline.place_of(cache),
                    f"{label(cache)}() comes after {mention(dataflow.name_of_draw(draw), place_of_op(draw))}",
                    "every epoch sees the very same random changes",
                    f"Move {label(cache)}() above {mention('the random map', line_that_made(stage))}.",
                )
                break


def _augmenting_draw(stage: Map) -> Op | None:
    function = stage.function
    # Stateless ops are random from epoch to epoch only if their seeds are.
    seeds_vary = any(
        source.kind is Kind.RANDOM and source.arguments["rerandomize_each_iteration"]
        for source in walk(stage)
    )
    random = (
        op for op in function.ops if dataflow.is_random(op) or (seeds_vary and "StatelessRandom" in op.type)
    )
    return next((op for op in random if dataflow.alters_examples(function, op)), None)


def frozen_shuffle(pipeline: Examined) -> Iterator[Finding]:
    for cache in _caches(pipeline):
        shuffle = next(filter(_reshuffles, _since_last_cache(cache)), None)
        if shuffle is None:
            continue
        later = pipeline.stages_after(cache)
        again = next(filter(_reshuffles, later), None)
        unbatched = again and any(stage.kind is Kind.UNBATCH for stage in later[: later.index(again)])
        # Batches that were formed after the shuffle stay together, however they are shuffled.
        batched = any("batch_size" in stage.arguments for stage in _between(pipeline, shuffle, cache))
        if again and (unbatched or not batched or batch_size(again) != batch_size(cache)):
            continue
        of_loader = any(hasattr(stage.owner, "file_paths") for stage in walk(cache))
        which = "the shuffle inside Keras's loader" if of_loader else "a shuffle"
        yield finding(
            "frozen-shuffle",
            "wrong",
            pipeline.place_of(cache),
            f"{label(cache)}() comes after {mention(which, line_that_made(shuffle))}",
            "the same examples share a batch in every epoch, and only the order of the batches changes"
            if again
            else "every epoch has the same examples in the same order",
            "Load with batch_size=None, and then call cache(), shuffle() and batch(), in that order."
            if of_loader
            else "Shuffle after the cache, and batch after that.",
        )


def _between(pipeline: Examined, first: Stage, last: Stage) -> list[Stage]:
    later = pipeline.stages_after(first)
    return later[: later.index(last)]


def _reshuffles(stage: Stage) -> bool:
    return is_reshuffle(stage) or stage.kind is Kind.SHUFFLE_AND_REPEAT

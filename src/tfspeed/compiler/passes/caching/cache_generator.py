"""Replay a generator that gives the same on every pass: `generator` becomes `recording | unbatch`."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.autotune.loaders import calls
from tfspeed.autotune.loaders.calls import Loader
from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.kinds import Kind, Trait
from tfspeed.compiler.ir.stages import ENDLESS, Stage, after, stacked_spec
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.data import datasets
from tfspeed.internals.graph import python_calls
from tfspeed.refusal import Refusal
from tfspeed.runtime.loaders.recording import LIVE_PASSES, Chunk, Recording, alone

_ASSUMED_PASSES, _MOST_PASSES_TIMED = 10, 32
# Who reads the new generator. A probe must not add to the recording.
_USER, _TIMING, _COMPARING = range(3)


def cache_generator(stage: Stage, facts: Facts) -> Proposals:
    if not facts.access.cache or (loader := _loader_of(stage)) is None:
        return
    place, downstream, passes = loader.call.place, facts.downstream[stage], _passes(stage, facts)
    if loader.examination.draws:
        yield Refusal("random", "the generator draws random numbers", place)
    elif downstream.skips_errors:
        yield Refusal("ignore-errors", "the generator could not go on after a bad element", place)
    elif passes <= LIVE_PASSES:
        reason = f"it is not read to its end more than {LIVE_PASSES} times, which recording takes"
        yield Refusal("read-once", reason, place)
    else:
        summary = "the generator is replayed from memory, if it fits and two whole passes agree"
        yield Rewrite(_replayed(stage, loader, passes, facts.access.memory), summary, place)


def _loader_of(stage: Stage) -> Loader | None:
    """If the stage is what from_generator makes, whose arguments are the same on every pass."""
    if stage.kind is not Kind.FLAT_MAP or stage.source.kind is not Kind.TENSOR:
        return None
    ops = [op for op in stage.functions["f"].ops if op.type != "Identity"]
    if [op.type for op in ops] != [calls.GENERATOR]:
        return None
    return calls.loader_of(calls.PythonCall(ops[0], stage).part("init"))


def _passes(stage: Stage, facts: Facts) -> int:
    """How often it is expected to be read to its end."""
    passes = 1.0
    while (consumer := facts.downstream[stage].consumer) is not None:
        if consumer.has(Trait.CACHES) or consumer.kind in (Kind.TAKE, Kind.TAKE_WHILE):
            return int(passes)
        if consumer.kind is Kind.REPEAT:
            passes *= _ASSUMED_PASSES if consumer.length == ENDLESS else max(consumer.number("count"), 1)
        stage = consumer
    # A reader that counts steps, with no repeat, has most likely been given an endless generator.
    if passes == 1 and facts.access.steps is not None:
        return 0
    return int(min(passes * (facts.access.epochs or _ASSUMED_PASSES), _MOST_PASSES_TIMED))


def _replayed(stage: Stage, loader: Loader, passes: int, budget_bytes: int | None) -> Stage:
    read = functools.partial(loader.call.elements, *loader.examination.samples[0].arguments)
    recording = Recording(loader.call.code, read, budget_bytes)

    def chunks(reader: np.ndarray) -> Iterator[Chunk]:
        if reader == _USER:
            return recording.chunks()
        return recording.typical_chunks(passes) if reader == _TIMING else map(alone, read())

    def singly(reader: np.ndarray) -> Iterator[Chunk]:
        return (
            tuple(part[row, ...] for part in chunk)
            for chunk in chunks(reader)
            for row in range(len(chunk[0]))
        )

    # TensorFlow 2.18 crashes when it unbatches empty arrays, and an open size may be zero.
    specs = tuple(datasets.flat_specs(stage.spec))
    stacked = all(part.shape.num_elements() for part in specs)
    dataset = tf.data.Dataset.from_generator(
        chunks if stacked else singly,
        args=[_USER],
        output_signature=stacked_spec(specs) if stacked else specs,
    )
    python_calls.hold(loader.call.token, dataset)
    [call] = calls.calls_in(source := lift(dataset).root)
    start = python_calls.function_of(call.token)
    assert start is not None
    own = replace(loader, call=call).probed_as(
        call.token, lambda _: start(_TIMING), lambda _: start(_COMPARING)
    )
    marked = calls.with_marks(source, calls.marks_for(own, False))
    return after(marked, Kind.UNBATCH, stage.spec) if stacked else marked

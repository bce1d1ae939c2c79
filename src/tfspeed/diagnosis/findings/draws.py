"""Find random numbers that are shared where they should not be, or not shared where they should."""

import collections
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.ops import Function, Op
from tfspeed.compiler.ir.places import place_of_op
from tfspeed.compiler.ir.stages import Map, Stage, walk
from tfspeed.diagnosis import live_objects
from tfspeed.diagnosis.findings import dataflow
from tfspeed.diagnosis.findings.subject import Examined, finding, line_that_made, mention
from tfspeed.internals.graph import graphs, resources
from tfspeed.internals.keras import keras_models
from tfspeed.report.entries import Finding


def shared_draw(pipeline: Examined) -> Iterator[Finding]:
    for stage in walk(pipeline.root):
        if not (
            pipeline.trains and isinstance(stage, Map) and (size := _examples_in_element(stage, pipeline)) > 1
        ):
            continue
        function = stage.function
        if _mixes_examples(stage):
            continue
        for draw in function.ops:
            if _is_one_for_all(draw, size) and dataflow.alters_examples(
                function, draw, _is_meant_to_be_shared
            ):
                yield finding(
                    "shared-draw",
                    "wrong",
                    place_of_op(draw) or pipeline.place_of(stage),
                    f"{dataflow.name_of_draw(draw)} runs after batch(), and draws once for the whole batch",
                    f"all {size} examples of a batch get the same change",
                    f"Move {mention('the map', line_that_made(stage))} above batch(); tfspeed batches it "
                    "again, with a draw for each example.",
                )


def _examples_in_element(stage: Stage, pipeline: Examined) -> int:
    for later in pipeline.stages_after(stage):
        if later.kind is Kind.UNBATCH:
            break
        if "batch_size" in later.arguments:
            return 1  # The first batch only cut the data into sequences.
    return batch_size(stage) or 1


def _mixes_examples(stage: Map) -> bool:
    """Return whether the map looks like MixUp or CutMix, which may use one ratio or box for a batch."""
    source = stage.source
    while source.inputs and source.kind is not Kind.ZIP and "batch_size" not in source.arguments:
        source = source.inputs[0]
    specs = [part.spec for part in source.inputs] if source.kind is Kind.ZIP else []
    twice = any(spec == specs[0] and tf.nest.is_nested(spec) for spec in specs[1:])
    return twice or any(map(_reorders_batch, stage.function.ops))


def _reorders_batch(op: Op) -> bool:
    if op.type == "StridedSlice":  # as in x[::-1], but not x[..., ::-1]
        strides = op.inputs[3].constant
        return strides is not None and strides[0] < 0
    axes = op.inputs[-1].constant if op.type in ("ReverseV2", "Roll") else None
    return op.type == "RandomShuffle" or (axes is not None and 0 in axes.flat)


def _is_one_for_all(op: Op, size: int) -> bool:
    if op.type not in families.DRAWS or any(
        f.filename.startswith(keras_models.LAYERS_FOLDER) for f in op.traceback or ()
    ):
        return False  # Keras's layers are written for batches, and share what they mean to.
    drawn = op.outputs[0]
    return drawn.static and not any(side % size == 0 for side in drawn.shape)


def _is_meant_to_be_shared(op: Op) -> bool:
    """Return whether the op takes a seed for other draws, or a size, of which a batch has only one."""
    sizes = op.type.startswith("Resize") and op.inputs[1].constant is None
    return sizes or (op.type.startswith("Stateless") and op.type not in families.BRANCHES | families.LOOPS)


def racing_seeds(pipeline: Examined) -> Iterator[Finding]:
    for stage in walk(pipeline.root):
        if not (isinstance(stage, Map) and stage.parallel) or stage.number("num_parallel_calls") == 1:
            continue
        seeds = _seeds_of_ops(stage.function) + _seeds_of_layers(stage.function)
        if seeds and not keras_models.is_deterministic():
            twins = max(collections.Counter(seeds).values()) > 1
            yield finding(
                "racing-seeds",
                "wrong",
                pipeline.place_of(stage),
                "a parallel map takes seeded draws in whatever order its threads arrive",
                "two ops with one seed drift apart, and an image no longer matches its mask or its pair"
                if twins
                else "the seed does not make a run repeatable",
                "Draw once and apply that draw to both, use stateless ops with a seed for each example, or "
                "remove num_parallel_calls.",
            )


def _seeds_of_ops(function: Function) -> list[object]:
    draws = (op for op in function.all_ops() if op.type in families.DRAWS and op.traceback is not None)
    return [op.attr("seed2") for op in draws if graphs.has_own_seed(op.traceback.op)]


def _seeds_of_layers(function: Function) -> list[object]:
    handles = {id(handle) for handle in function.captures if resources.is_seed_variable(handle)}
    layers = live_objects.instances(keras.Layer) if handles else ()
    return [
        layer.seed
        for layer in layers
        if isinstance(getattr(layer, "seed", None), int)
        and any(
            isinstance(held, keras.random.SeedGenerator)
            and keras_models.was_given_a_seed(held)
            and id(held.state.value.handle) in handles
            for held in vars(layer).values()
        )
    ]

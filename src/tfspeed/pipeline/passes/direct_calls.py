"""Let tf.data call the functions that rewrites have written without placing and optimizing them first.

It would do that again for every iterator, at about 0.2 ms an op, and route each call between devices.
These functions are simplified already, and run on the CPU alone.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.internals import selfcheck
from tfspeed.pipeline.caching.store import store_of
from tfspeed.pipeline.facts import Facts, holds_datasets
from tfspeed.pipeline.graph import families
from tfspeed.pipeline.graph.effects import calls_python
from tfspeed.pipeline.graph.ir import CACHED, Function, Op, Value
from tfspeed.pipeline.graph.rounding import rounds, sensitive_values
from tfspeed.pipeline.passes import runs
from tfspeed.pipeline.passes.regrouping import joins_delicate_ops
from tfspeed.pipeline.stages import Stage

# Grappler or oneDNN may put another kernel in the place of these, and of elementwise ops but for a few.
_REPLACED = ("AddN", "Softmax", "MatMul", "Einsum", "Conv", "AvgPool", "BiasAdd", "BatchNorm")
_NEVER_REPLACED = families.names("Add AddV2 Sub Mul Cast")


def settled(stage: Stage, among: Collection[Stage], facts: Facts) -> Stage:
    """The pipeline in which those of the stages `among` are direct that may be."""
    inputs = tuple(settled(source, among, facts) for source in stage.inputs)
    direct = _may_be_direct(stage, facts) if stage in among else stage.direct
    return (
        stage
        if (inputs, direct) == (stage.inputs, stage.direct)
        else replace(stage, inputs=inputs, direct=direct)
    )


def _may_be_direct(stage: Stage, facts: Facts) -> bool:
    if not runs.is_editable(stage) or holds_datasets(stage) or facts.reader.distributed:
        return False
    function = stage.functions["f"]
    if not _is_on_the_cpu(function):
        return False
    # A dataset inside a function has rewrites of its own to wait for.
    if any(op.type in families.DATASET_BUILDERS or calls_python(op) for op in function.all_ops()):
        return False
    return selfcheck.has_direct_calls() and not _depends_on_grappler(function, facts.downstream[stage].rounds)


def _is_on_the_cpu(function: Function) -> bool:
    """Keras puts a layer's variables on an accelerator if there is one, which a direct call cannot reach."""
    names = {*(op.device for op in function.all_ops()), *(tensor.device for tensor in function.captures)}
    return all(
        device.job in (None, "localhost") and device.device_type in (None, "CPU") and not device.device_index
        for device in map(tf.DeviceSpec.from_string, names)
    )


def _depends_on_grappler(function: Function, results_too: bool) -> bool:
    """Whether the function, run just as it stands, could give other data than it would have."""
    sensitive = sensitive_values(function, results_too)
    for op in function.ops:
        matters = not sensitive.isdisjoint(op.outputs)
        if _is_mended(op, function) or (matters and _may_be_replaced(op)):
            return True
        bodies = [store_of(op).plan.body] if CACHED in op.attrs else op.bodies
        if any(not body.compiled and _depends_on_grappler(body, matters) for body in bodies):
            return True
    return joins_delicate_ops(function, results_too)


def _may_be_replaced(op: Op) -> bool:
    if op.type in families.ELEMENTWISE:
        return rounds(op) and op.type not in _NEVER_REPLACED
    return any(word in op.type for word in _REPLACED)


def _is_mended(op: Op, function: Function) -> bool:
    """Grappler's forms of `log(1 + x)`, `exp(x) - 1` and `log(softmax(x))` differ in more than a bit."""
    maker = function.producers.get(op.inputs[0]) if op.inputs else None
    match op.type, maker:
        case ("Log", Op(type="Add" | "AddV2", inputs=terms)) | ("Sub", Op(type="Exp", inputs=terms)):
            return any(map(_is_one, (*terms, *op.inputs)))
        case "Log", Op(type="Softmax"):
            return True
    return False


def _is_one(value: Value) -> bool:
    return value.constant is not None and bool(np.all(value.constant == 1))

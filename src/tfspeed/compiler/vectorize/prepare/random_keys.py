"""Draw straight from a seed: `UniformV2(shape, *GetKeyCounter(seed), alg)` becomes `Uniform(shape, seed)`.

The CPU kernels give the same numbers either way, and a batch then needs one pass through Philox, not two.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.ops import Function, Op

PHILOX_ON_A_CPU = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)
_KEYED = families.names(
    "StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 "
    "StatelessRandomNormalV2 StatelessTruncatedNormalV2"
)


def draw_from_seeds(function: Function) -> Function:
    # XLA picks another algorithm than the kernels do.
    ops = function.ops if function.compiled else tuple(_from_seed(op, function) for op in function.ops)
    return function if ops == function.ops else replace(function, ops=ops)


def _from_seed(op: Op, function: Function) -> Op:
    if op.type in families.BRANCHES:
        return op.with_bodies(draw_from_seeds)
    if op.type not in _KEYED:
        return op
    shape, key, counter, algorithm, *limits = op.inputs
    source = function.producers.get(key)
    if source is None or source.type != "StatelessRandomGetKeyCounter" or source.outputs != (key, counter):
        return op
    if algorithm.constant not in PHILOX_ON_A_CPU:
        return op
    [seed] = source.inputs
    inputs, after = (shape, seed, *limits), op.after | source.after
    older = replace(op, type=op.type.removesuffix("V2"), inputs=inputs, attrs={}, after=after)
    return older.with_attrs(dtype=op.outputs[0].dtype, T=shape.dtype, Tseed=seed.dtype)

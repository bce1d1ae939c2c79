"""Keep an op from being batched if it could then round another way, and its consumers do not tolerate it."""

from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from tfspeed.compiler.analysis.numerics.kernels import same_in_a_batch
from tfspeed.compiler.analysis.numerics.ranges import open_bodies
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.ir import Function, Op
from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, Rule, loop_over_examples
from tfspeed.compiler.vectorize.pixels.form import lacks_subnormals
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal

ROUNDS = "in a batch it could round another way, and what follows is not known to keep that small"


@dataclass(frozen=True)
class RoundingSensitiveOps:
    """Holds the ops whose last bit matters: for any input, or only for subnormal numbers."""

    always: frozenset[Op] = frozenset()
    on_subnormals: frozenset[Op] = frozenset()

    @classmethod
    def among(cls, function: Function, tolerances: Tolerances) -> "RoundingSensitiveOps":
        inexact = {op for op in _ops(function) if not same_in_a_batch(op, tolerances.ranges)}
        # Other datasets read the same cache, and what follows it there may tolerate nothing.
        cached = {inner for op in _ops(function) if op.cache for inner in _ops(op.cache.body)}
        found = {op for op in inexact if op in cached or not tolerances.allow(op)}
        guarded = frozenset(op for op in found - cached if tolerances.allow(op, no_subnormals=True))
        return cls(frozenset(found - guarded), guarded)

    def apply(self, rule: Rule, call: Call) -> Result:
        if call.op not in self.always and call.op not in self.on_subnormals:
            return rule(call)
        if call.op in self.always or any(isinstance(operand, RaggedBatch) for operand in call.operands):
            raise Refusal("rounding", ROUNDS)
        usual = tf.reduce_all([lacks_subnormals(call.aligned(i, 0)) for i in range(len(call.operands))])
        return graphs.rare_branch(
            usual, lambda: tf.nest.flatten(rule(call)), lambda: loop_over_examples(call)
        )


def _ops(function: Function) -> Iterator[Op]:
    for op in function.ops:
        yield op
        for body in open_bodies(op):
            yield from _ops(body)

"""The checker finds broken IR, and an edited function has no trace."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, slices

from tfspeed.compiler.backend.lower import lower
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.checker import MalformedIR, check_pipeline
from tfspeed.compiler.ir.ops import CACHED, Value

ROWS = np.arange(6, dtype="int32").reshape(2, 3)


def mapping():
    """Its ops are a Neg and then an Abs."""
    return lift(slices(ROWS).map(lambda x: tf.abs(-x))).root


def edited(stage, **changes):
    [(name, function)] = stage.functions.items()
    return replace(stage, functions={name: replace(function, **changes)})


def with_ops(change):
    stage = mapping()
    return edited(stage, ops=tuple(change(*stage.function.ops)))


def with_other_spec(dataset, spec):
    return replace(lift(dataset).root, spec=spec)


def with_one_tag_twice():
    zipped = lift(Dataset.zip(slices(ROWS), slices(ROWS))).root
    return replace(zipped, inputs=(zipped.inputs[0],) * 2)


def with_a_branch_short_of_an_operand():
    stage = lift(slices(ROWS).map(lambda x: tf.cond(x[0] > 0, lambda: -x, lambda: x))).root
    *others, branch = stage.function.ops
    return edited(stage, ops=(*others, replace(branch, inputs=branch.inputs[:1])))


def with_a_number_for_a_verdict():
    stage = lift(slices(ROWS).filter(lambda x: x[0] > 0)).root
    return edited(stage, results=stage.function.arguments)


BROKEN = {
    "Abs uses a value before it is defined": lambda: with_ops(lambda neg, last: [last, neg]),
    "Neg defines a value again": lambda: with_ops(lambda neg, last: [neg, neg, last]),
    "Neg waits for an op": lambda: with_ops(lambda neg, last: [replace(neg, after={last.done}), last]),
    "a result of a function is not defined": lambda: with_ops(lambda neg, last: [neg]),
    "lost its cache": lambda: with_ops(lambda neg, last: [neg.with_attrs(**{CACHED: True}), last]),
    "results are float32": lambda: edited(mapping(), results=(Value.of([1, 2, 3], tf.float32),)),
    r"arguments are int32\(3,\), where int32\(2,\)": lambda: replace(
        mapping(), inputs=(replace(lift(slices(ROWS.T)).root, tag=9),)
    ),
    "where bool": with_a_number_for_a_verdict,
    r"batch\(2\): its elements": lambda: with_other_spec(slices(ROWS).batch(2), tf.TensorSpec([3], tf.int32)),
    "unbatch: its input's": lambda: with_other_spec(slices(ROWS).unbatch(), tf.TensorSpec([3], tf.int32)),
    r"take\(1\): its elements": lambda: with_other_spec(slices(ROWS).take(1), tf.TensorSpec([3], tf.int64)),
    "two stages have the tag": with_one_tag_twice,
    "the operands of StatelessIf": with_a_branch_short_of_an_operand,
}


@pytest.mark.parametrize("fault", BROKEN)
def test_the_checker_names_the_pass_and_the_fault(fault):
    with pytest.raises(MalformedIR, match=f"(?s)After some-pass:.*{fault}"):
        check_pipeline(BROKEN[fault](), "some-pass")


def test_an_edited_function_runs_as_edited_and_not_as_it_was_traced():
    stage = mapping()
    assert stage.function.traced is not None
    negating = edited(stage, ops=stage.function.ops[:1], results=stage.function.ops[0].outputs)
    assert [row.tolist() for row in lower(negating, {}).as_numpy_iterator()] == (-ROWS).tolist()
    with pytest.raises(ValueError, match="init=False"):
        replace(negating.function, traced=stage.function.traced)

"""Any change to a function changes its key, and nothing else does.

Set TFSPEED_TEST_SEEDS to a range such as 1000:1300 to try other functions.
"""

import itertools
import os
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from support import forking, named_work
from support.named_work import nested_work, random_work

from tfspeed.compiler.analysis.caching.identity import identity
from tfspeed.compiler.ir import edit
from tfspeed.compiler.ir.ops import Value
from tfspeed.compiler.ir.read import trace

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:5").split(":")))
CHANGES = 50  # of each random function


def other_attr(value):
    changed = type(value)()
    changed.CopyFrom(value)
    match value.WhichOneof("value"):
        case "b":
            changed.b = not value.b
        case "i" | "f" | "type" as field:
            setattr(changed, field, getattr(value, field) % 20 + 1)
        case "s":
            changed.s += b"x"
        case "shape":
            changed.shape.dim.add(size=1)
        case _:
            changed.list.i.append(1)
    return changed


def other_constants(value):
    array = value.constant
    yield Value.of(array[np.newaxis], value.dtype)
    if array.size:
        changed, last = array.copy(), array.flat[-1]
        if value.dtype == tf.string:
            changed.flat[-1] = last + b"\0"
        else:
            changed.reshape(-1).view("uint8")[-array.itemsize] ^= 1  # the lowest bit of the last value
        yield Value.of(changed, value.dtype)


def differ(one, other):
    if one.constant is None or other.constant is None:
        return one is not other
    return one.dtype != other.dtype or not np.array_equal(one.constant, other.constant)


def with_item(items, position, item):
    return (*items[:position], item, *items[position + 1 :])


def changed_ops(op):
    yield replace(op, type=op.type + "V9")
    # A table cannot be read with other types than its own.
    fixed = {"Tin", "Tout"} if op.type == "LookupTableFindV2" else set()
    for name in sorted(set(op.attrs) - set(op.functions) - fixed):
        yield replace(op, attrs={**op.attrs, name: other_attr(op.attrs[name])})
    for position, value in enumerate(op.inputs):
        for other in other_constants(value) if value.constant is not None else ():
            yield replace(op, inputs=with_item(op.inputs, position, other))
    for (i, one), (j, other) in itertools.combinations(enumerate(op.inputs), 2):
        if differ(one, other) and tf.resource not in (one.dtype, other.dtype):
            yield replace(op, inputs=with_item(with_item(op.inputs, i, other), j, one))
    for name, group in sorted(op.functions.items()):
        for position, body in enumerate(group):
            for other in changed_functions(body):
                yield replace(op, functions={**op.functions, name: with_item(group, position, other)})


def changed_functions(function):
    for position, op in enumerate(function.ops):
        for other in changed_ops(op):
            yield replace(function, ops=with_item(function.ops, position, other))
    if len(function.results) > 1 and differ(function.results[0], function.results[-1]):
        yield replace(function, results=function.results[::-1])


@pytest.mark.parametrize("seed", [None, *SEEDS])
def test_any_change_to_one_op_gives_a_key_of_its_own(seed):
    function = nested_work() if seed is None else random_work(seed)
    changed = list(changed_functions(function))
    chosen = random.Random(seed or 0).sample(changed, min(len(changed), CHANGES))
    keys = [identity(function), *map(identity, chosen)]
    assert keys[0] is not None
    assert len(set(keys)) == len(keys)


def test_each_edit_of_the_source_gives_a_key_of_its_own():
    edits = [
        {},
        {"branches": (tf.cos, tf.sin)},
        {"cases": (tf.exp, tf.abs, tf.tanh)},
        {"limit": 4},
        {"captured": (2, 1)},
        {"words": ("a", "c")},
        {"words": ("b", "a")},
    ]
    assert len({identity(nested_work(**edit)) for edit in edits} - {None}) == len(edits)


def test_the_order_of_an_ops_attributes_does_not_count():
    def backwards(op):
        return replace(
            op, attrs=dict(reversed(op.attrs.items())), functions=dict(reversed(op.functions.items()))
        )

    function = nested_work()
    assert identity(edit.with_each_op(function, backwards)) == identity(function)


def test_another_process_that_traces_in_another_order_finds_the_same_keys():
    """Its strings have other hashes too."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", named_work.__name__]
    done = forking.run(command, env=environment)
    assert done.stdout.strip() == str(sorted(named_work.keys(named_work.SEEDS).values())), done.stderr


def test_work_that_depends_on_what_cannot_be_seen_has_no_key():
    variable = tf.Variable(1.0)
    for body in (lambda x: [x + variable], lambda x: [tf.numpy_function(np.sin, [x], tf.float32)]):
        assert identity(trace(body, [tf.TensorSpec([])])) is None

"""Conditionals become switches and stay calls, and each example still takes the branches that it took."""

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, noise
from support.pipelines import apply, assert_same_elements, compiled, slices

from tfspeed.compiler.passes.cleanup import direct_calls
from tfspeed.compiler.passes.pruning import skip_branches

SQUARES = noise(24, 3, 3)
NUMBERS = np.arange(24, dtype="int32") % 6 - 1


@pytest.fixture(autouse=True)
def small_branches_count(monkeypatch):
    monkeypatch.setattr(skip_branches, "_OPS_WORTH_A_CALL", 2)
    monkeypatch.setattr(skip_branches, "_LEAST_OPS_SKIPPED", 2)


def branching(body, epochs=1, numbers=NUMBERS):
    """Assert that the pass keeps the elements, and return the types of the conditionals that are left."""
    plain = tf.autograph.experimental.do_not_convert(body)
    fast = apply("skip-branches", slices(SQUARES, numbers).map(plain).repeat(epochs), verify=False)
    assert_same_elements(fast, slices(SQUARES, numbers).map(plain).repeat(epochs), epochs, tolerance=0)
    assert fast.root.source.direct
    return [op.type.removeprefix("Stateless") for op in fast.root.source.function.ops if op.functions]


def row(x, n, numbers, change=lambda x, number: tf.roll(x, 1, 0) + number):
    for number in numbers:
        x = tf.cond(tf.equal(n, number), lambda x=x, number=number: change(x, number), lambda x=x: x)
    return x


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("numbers", [(0, 1, 2), (3, -1, 1)])
def test_conditionals_that_exclude_each_other_become_one_switch(numbers, dtype):
    assert branching(lambda x, n: row(x, n, numbers), numbers=NUMBERS.astype(dtype)) == ["Case"]


def test_a_number_that_recurs_starts_another_switch():
    assert branching(lambda x, n: row(x, n, (0, 1, 0, 2))) == ["Case", "Case"]


def test_work_between_two_conditionals_parts_them():
    assert branching(lambda x, n: row(row(x, n, (0, 1)) * 2, n, (2,))) == ["Case", "If"]


def test_a_result_from_the_middle_of_a_row_is_kept():
    def body(x, n):
        middle = row(x, n, (0, 1))
        return row(middle, n, (2, 3)), middle

    assert branching(body) == ["Case"]


def test_rows_with_other_selectors_keep_their_order():
    assert branching(lambda x, n: row(row(row(x, n, (0, 1)), n // 2, (0, 1)), n, (2, 3))) == ["Case"] * 3


def test_seeded_draws_go_on_only_in_the_branch_that_is_taken():
    def body(x, n):
        return row(x, n, (0, 1, 2), lambda x, number: x + tf.random.uniform([], seed=number + 1))

    assert branching(body, epochs=2) == ["Case"]


def test_branches_still_read_their_tables_and_variables():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [5.0]), 2.0)
    scale, large = tf.Variable(3.0), tf.constant(noise(200, 3))

    def body(x, n):
        return row(x, n, (0, 1, 2), lambda x, number: x * [scale, table.lookup(n), large[n]][number])

    assert branching(body) == ["Case"]


def test_a_read_still_waits_for_a_write_in_the_first_conditional_of_a_row():
    count = tf.Variable(0.0)

    def body(x, n):
        return row(row(x, n, (0,), lambda x, _: x + count.assign_add(1.0)), n, (1,)), count.read_value()

    written = slices(SQUARES, NUMBERS).map(as_written(body))
    switch, read = compiled("skip-branches", written).root.function.ops
    assert (switch.type, read.after) == ("Case", {switch.done})


def out_of_range(x, n):
    """Fails for an `n` above 2."""
    return tf.gather(x, tf.fill([3], tf.abs(n)))


@pytest.mark.parametrize(
    "first",
    [
        lambda x, n: row(x, n, (3,), lambda x, _: out_of_range(x, n)),
        lambda x, n: tf.cond(n > 1, lambda: out_of_range(x, n), lambda: x),
        lambda x, n: tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, out_of_range(x, n)), (0, x))[1],
    ],
)
def test_a_conditional_or_a_loop_fails_even_if_only_a_branch_not_taken_reads_it(first):
    def body(x, n):
        result = first(x, n)
        return tf.cond(tf.equal(n, 1), lambda: -result, lambda: x)

    written = slices(SQUARES, NUMBERS).map(as_written(body))
    for version in (written, apply("skip-branches", written, verify=False)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            list(version)


def pair(x, n):
    return tf.cond(n > 1, lambda: (out_of_range(x, n), -x), lambda: (x, x))


def handed_in(x, n):
    unused = out_of_range(x, n)
    return tf.cond(n > 1, lambda: (unused, -x), lambda: (unused, x))


def looped(x, n):
    def step(i, _, x):
        return i + 1, out_of_range(x, n), pair(x, n)[1]

    return tf.while_loop(lambda i, *_: i < n, step, (0, x, x))[1:]


@pytest.mark.parametrize("both", [pair, handed_in, looped, tf.function(pair, autograph=False)])
def test_a_result_that_nothing_reads_raises_no_error(both):
    assert branching(lambda x, n: both(x, n)[1]) in (["If"], ["While"])


def test_a_tiny_conditional_becomes_a_select_unless_it_guards_an_error():
    def body(x, n):
        signed = tf.cond(n > 1, lambda: 0.5, lambda: -0.5)
        return row(x * signed, n, (0, 1)), tf.cond(n != 0, lambda: 10 // n, lambda: -1)

    assert branching(body) == ["Case", "If"]


@pytest.mark.parametrize("in_branch", [True, False])
def test_a_convolution_keeps_its_kernel_in_a_direct_call(in_branch, monkeypatch):
    monkeypatch.setattr(direct_calls, "_OPS_FOR_EACH_CALL", 2)
    images, kernel = noise(6, 1, 12, 12, 3) * 1e7, noise(3, 3, 3, 1)

    def sharpened(x, n):
        smooth = lambda: tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME")  # noqa: E731
        return tf.cast(tf.cond(n > 0, smooth, lambda: x) if in_branch else row(smooth(), n, (0, 1)), tf.int64)

    fast = apply("skip-branches", slices(images, NUMBERS[:6]).map(sharpened), verify=False)
    assert fast.root.direct
    assert_same_elements(fast, slices(images, NUMBERS[:6]).map(sharpened))


@pytest.mark.parametrize(
    ("condition", "is_left"),
    [
        (lambda draw: draw < 1.0, False),
        (lambda draw: draw < 0.0, False),
        (lambda draw: draw < 0.999999, True),
        (lambda draw: draw > 0.0, True),
        (lambda draw: tf.cast(tf.floor(draw + 1.0), tf.bool), False),
        (lambda draw: tf.cast(tf.floor(draw + 0.0), tf.bool), False),
        (lambda draw: tf.cast(tf.floor(draw + 1e-6), tf.bool), True),
        (lambda draw: tf.cast(tf.floor(draw * 4 - 2), tf.bool), True),
    ],
)
def test_a_condition_that_no_draw_can_change_is_settled(condition, is_left):
    def build():
        return slices(SQUARES).map(
            lambda x: tf.cond(condition(tf.random.uniform([], seed=1)), lambda: x + 1, lambda: x)
        )

    assert any(op.functions for op in compiled("", build()).root.function.ops) == is_left
    assert_same_elements(apply("batch-map", build().batch(5), verify=False), build().batch(5))


@pytest.mark.parametrize(("can_fail", "conditionals"), [(False, 1), (True, 0)])
def test_heavy_work_for_one_side_of_a_select_is_done_only_where_that_side_is_picked(can_fail, conditionals):
    def body(x, n):
        turned = tf.image.adjust_hue(x, tf.random.uniform([], seed=1))
        turned = tf.gather(turned, tf.range(80) + n - n) if can_fail else turned
        return tf.where(n > 1, turned, x)

    def build():
        return slices(noise(6, 80, 80, 3), NUMBERS[:6]).map(body)

    fast = apply("skip-branches", build(), verify=False)
    assert sum(len(op.functions) == 2 for op in fast.root.function.ops) == conditionals
    assert_same_elements(fast, build(), tolerance=0)


def test_branches_inside_a_loop_are_skipped_too():
    def body(x, n):
        return tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, row(x, i, (0, 2))), (0, x))[1]

    assert branching(body) == ["While"]

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import assert_batches, assert_both_fail, noise, split_of, whole
from support.pipelines import compiled, describe, slices

SQUARES = noise(7, 3, 3)
PLACES = np.array([0, 5, 1, 9, 9, 9, 2], "int32")


def types(body, *arrays):
    return {op.type for op in split_of(body, *arrays).tail.ops}


def test_a_branch_that_cannot_fail_becomes_a_select():
    def body(x):
        return tf.cond(x[0, 0] > 0, lambda: (x * 2, "up"), lambda: (tf.transpose(x), "down"))

    assert_batches(body, SQUARES)
    assert "Select" in types(body, SQUARES)


def test_a_branch_that_guards_an_index_runs_on_its_own_examples_only():
    def body(x, i):
        return tf.cond(i < 3, lambda: tf.gather(x, i), lambda: x[0] * 0)

    assert_batches(body, SQUARES, PLACES)
    assert "Select" not in types(body, SQUARES, PLACES)


def test_a_division_by_zero_in_a_branch_not_taken_is_no_error():
    assert_batches(lambda i: tf.cond(i != 0, lambda: 10 // i, lambda: -1), PLACES)


def test_a_case_takes_its_last_branch_out_of_range():
    def body(x, i):
        return tf.switch_case(i - 1, [lambda: x, lambda: -x, lambda: x + 1])

    assert_batches(body, SQUARES, PLACES)


def test_branches_nest():
    def body(x, i):
        return tf.cond(i < 3, lambda: tf.cond(x[0, 0] > 0, lambda: x[i], lambda: x[:, i]), lambda: x[1])

    assert_batches(body, SQUARES, PLACES)


def test_a_seeded_draw_in_a_branch_moves_on_only_where_the_branch_is_taken():
    def body(x):
        return tf.cond(x[0, 0] > 0, lambda: x + tf.random.uniform([], seed=3), lambda: x)

    assert_batches(body, noise(20, 3, 3))


def test_an_assertion_names_the_example_that_fails():
    def body(i):
        tf.debugging.assert_less(i, 5, message="label too high")
        return i + 1

    assert_batches(body, whole(5, 7))
    assert_both_fail(body, np.array([0, 77, 1], "int32"), match=r"(?s)label too high.*\[77\]")


def test_an_assertion_in_a_branch_concerns_its_own_examples():
    def body(i):
        def checked():
            tf.Assert(i < 9, [i])
            return i

        return tf.cond(i % 2 == 0, checked, lambda: -i)

    assert_batches(body, PLACES)
    assert_both_fail(body, PLACES + 1)


def test_check_numerics_still_fails():
    assert_both_fail(lambda x: tf.debugging.check_numerics(tf.math.log(x), "log"), SQUARES)


@pytest.mark.parametrize(("ends", "bins"), [([0, 255], 256), ([3, 200], 7)])
def test_each_example_has_a_histogram_of_its_own(ends, bins):
    assert_batches(
        lambda x: tf.histogram_fixed_width(x, ends, bins), whole(300, 7, 3, 30).astype("int32") - 9
    )


def test_a_branch_that_no_example_takes_gives_nothing():
    assert_batches(lambda x, i: tf.cond(i < 99, lambda: tf.roll(x, i, 0), lambda: x), SQUARES, PLACES)


def test_an_op_that_must_keep_its_bits_does_not_keep_its_branch_from_a_batch():
    def body(x, i):
        return tf.cond(i < 3, lambda: tf.floor(tf.cos(x[i] * 9) * 1e7), lambda: x[0])

    cut = split_of(body, SQUARES, PLACES)
    assert "DynamicPartition" in {op.type for op in cut.tail.ops}
    assert_batches(body, SQUARES, PLACES)


def test_a_branch_on_large_examples_stays_per_example():
    def body(x, i):
        return -tf.cond(i < 3, lambda: tf.roll(x, i, 0), lambda: x)

    pipeline = slices(np.zeros((7, 128, 128), "float32"), PLACES).map(body).batch(3)
    assert describe(compiled("batch-map", pipeline).root) == "slices | map | batch(3) | map"

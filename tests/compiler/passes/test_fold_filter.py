import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, noise
from support.pipelines import Dataset, apply, assert_rewrites, assert_same_elements, slices

from tfspeed.optimized import replay

VALUES, LABELS = noise(23, 2), np.arange(23) % 3
TEXTS = [str(number) for number in range(23)]
BOTH = "fold-filter merge-branches"
WRONG_LENGTH = tf.data.experimental.assert_cardinality(99)


def of_class(rows, wanted):
    return rows.filter(as_written(lambda _, label: label == wanted))


def parsed(texts=TEXTS):
    return slices(texts, LABELS).map(as_written(lambda text, label: (tf.strings.to_number(text), label)))


def test_classes_are_mixed_as_row_numbers_and_gathered_once_a_batch():
    def build():
        # Each branch has a copy of the arrays and a trace of the map of its own.
        scaled = (slices(VALUES, LABELS).map(as_written(lambda x, y: (x * 2, y))) for _ in range(2))
        classes = [of_class(rows, c).shuffle(4, seed=c + 1).repeat(2) for c, rows in enumerate(scaled)]
        return Dataset.sample_from_datasets(classes, [0.3, 0.7], 1, False, True).batch(4)

    chooser, branch = "random | batch(2) | batch(32) | map | unbatch", "range | shuffle(4) | repeat(2)"
    shape = f"directed_interleave({chooser}, {branch}, {branch}) | batch(4) | map"
    assert_rewrites(f"{BOTH} batch-map chunk-choices", build, shape)


def test_branches_that_differ_keep_their_maps():
    def build():
        classes = [of_class(slices(VALUES + c, LABELS), c) for c in range(2)]
        return Dataset.choose_from_datasets(classes, Dataset.range(2).repeat(5))

    assert_rewrites(BOTH, build, "directed_interleave(range, range | map, range | map)", epochs=1)


@pytest.mark.parametrize(
    ("before", "shape"),
    [
        (lambda rows: rows.shuffle(9, seed=1), "range | shuffle(9) | batch(1024) | map | unbatch | map"),
        (lambda rows: rows.filter(lambda x, _: tf.argmax(x) > 0).prefetch(1), "range | prefetch | map"),
        (lambda rows: rows.repeat(), "range | repeat | ignore_errors | map"),
    ],
    ids=["a shuffle", "another filter", "no end"],
)
def test_stages_before_the_filter_see_the_rows_that_they_saw(before, shape):
    rewritten = apply("fold-filter", of_class(before(slices(VALUES, LABELS)), 1))
    assert rewritten.shape == shape
    assert_same_elements(rewritten.take(9), of_class(before(slices(VALUES, LABELS)), 1).take(9), epochs=2)


@pytest.mark.parametrize(
    "test",
    [
        lambda _, label: 6 // (label - 1) > 0,
        lambda _, label: label > 5,
        lambda x, _: tf.random.uniform([], seed=1) > x[0],
        lambda _, label, least=tf.Variable(np.int64(1)): label >= least,  # noqa: B008
    ],
    ids=["fails", "keeps nothing", "draws", "reads a variable"],
)
def test_a_test_that_is_no_constant_stays(test):
    rows = slices(VALUES, LABELS).filter(as_written(test))
    assert apply("fold-filter", rows, verify=False).shape == "slices | filter"


def test_a_wrong_length_is_still_an_error():
    rows = of_class(slices(VALUES, LABELS).apply(WRONG_LENGTH).repeat(), 1)
    assert apply("fold-filter", rows, verify=False).shape.endswith("filter")


@pytest.mark.parametrize(
    ("classes", "repeats", "is_folded"),
    [((0, 1, 2), False, True), ((0, 1), False, False), ((0, 1, 2), True, False)],
)
def test_work_that_can_fail_moves_behind_the_filters_only_if_each_row_is_met(classes, repeats, is_folded):
    def build():
        rows = parsed([*TEXTS[:-3], "n/a", *TEXTS[-2:]])
        parts = [of_class(rows, c) for c in classes]
        return Dataset.sample_from_datasets([part.repeat() if repeats else part for part in parts], seed=1)

    rewritten = apply(BOTH, build(), verify=False)
    assert ("filter" not in rewritten.shape) == is_folded
    assert replay.errors_may_come_late(rewritten.compilation.lifted.root, rewritten.root) == is_folded
    with pytest.raises(tf.errors.InvalidArgumentError, match="n/a"):
        list(rewritten)

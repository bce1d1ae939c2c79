import numpy as np
import tensorflow as tf
from support.oracle import as_written, whole
from support.pipelines import apply, assert_same_elements, compiled, parts, slices


def corners(*shape, seed):
    """On a coarse grid, so that overlaps tie."""
    low = whole(6, *shape, 2, seed=seed)
    return np.concatenate([low, low + 1 + whole(4, *shape, 2, seed=seed + 1)], -1).astype("float32") / 7


ANCHORS, BOXES = corners(2050, seed=0), corners(9, 520, seed=2)
COUNTS = np.array([3, 1, 0, 8, 19, 520, 4, 4, 4], "int32")
BOXES[6, 1, 2], BOXES[7, 0, 0], BOXES[8, 2] = np.nan, -0.0, 0


def overlaps(boxes):
    ours, theirs = tf.split(boxes, 4, axis=1), [side[None] for side in tf.unstack(ANCHORS, axis=1)]
    sides = [tf.minimum(ours[n + 2], theirs[n + 2]) - tf.maximum(ours[n], theirs[n]) for n in (0, 1)]
    shared = tf.maximum(sides[0], 0.0) * tf.maximum(sides[1], 0.0)
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (ours, theirs)]
    return shared / (areas[0] + areas[1] - shared)


def targets(boxes, shift):
    matrix = overlaps(boxes)

    def matched():
        best_anchors = tf.argmax(matrix, 1)
        forced = tf.one_hot(best_anchors, tf.shape(matrix)[1])
        found = tf.where(tf.reduce_max(forced, 0) > 0, tf.argmax(forced, 0), tf.argmax(matrix, 0))
        is_best = tf.reduce_any(matrix == tf.reduce_max(matrix, 1, keepdims=True), 0)
        return (
            tf.gather(boxes, found + shift),
            is_best,
            tf.reduce_max(matrix / ANCHORS[:, 2], 0),
            best_anchors,
        )

    def unmatched():
        return tf.zeros([2050, 4]), tf.zeros([2050], tf.bool), tf.zeros([2050]), tf.zeros([0], tf.int64)

    return tf.cond(tf.size(boxes) > 0, matched, unmatched)


def examples(body, shifts=(0,) * 9):
    return slices(BOXES, COUNTS, np.array(shifts)).map(
        as_written(lambda boxes, n, shift: body(boxes[:n], shift))
    )


def outcomes(dataset):
    iterator = iter(dataset)
    for _ in COUNTS:
        try:
            yield [(part.shape, part.tobytes()) for part in parts(next(iterator))]
        except tf.errors.InvalidArgumentError:
            yield "fails"


def test_anchors_get_the_same_targets_from_lists_that_are_empty_long_odd_or_bad():
    written = examples(targets, shifts=[0, 1, 0, 0, 0, 0, 0, 0, 0])
    rewritten = apply("fuse-pairs", written, verify=False)
    assert "PartitionedCall" in {op.type for op in rewritten.root.function.ops}
    assert rewritten.root.direct
    expected = list(outcomes(written))
    assert expected[1] == "fails"
    assert list(outcomes(rewritten)) == expected


def test_pairs_are_compiled_inside_a_branch_that_holds_other_work():
    def body(boxes, _):
        return tf.cond(
            tf.size(boxes) > 0, lambda: tf.unique(tf.argmax(overlaps(boxes), 1)).idx, lambda: tf.range(2)
        )

    version = compiled("fuse-pairs fuse-pairs", examples(body))
    assert len(version.steps) == 1
    [choice] = (op for op in version.root.function.ops if op.bodies)
    assert {"PartitionedCall", "Unique"} <= {op.type for op in choice.functions["then_branch"][0].ops}


def test_pairs_stay_as_written_if_all_are_needed_or_a_zero_could_change_its_sign():
    assert apply("fuse-pairs", examples(lambda boxes, _: tf.reduce_sum(overlaps(boxes), 0))).codes == {
        "needs-whole"
    }
    steep = examples(lambda boxes, _: tf.argmax(1 / tf.maximum(boxes[:, :1] * ANCHORS[:, 0], 0.0), 0))
    assert apply("fuse-pairs", steep).codes == {"rounding"}


def test_a_list_that_meets_a_known_axis_is_not_taken_for_columns():
    def body(boxes, scales):
        return tf.reduce_max(boxes[:, :1] - ANCHORS[:, 0], 1, keepdims=True) * boxes / scales

    written = slices(BOXES[:2], [4, 4]).map(as_written(lambda boxes, n: body(boxes[:n], 1 + boxes[0, :n])))
    rewritten = apply("fuse-pairs", written, verify=False)
    assert "PartitionedCall" in {op.type for op in rewritten.root.function.ops}
    assert_same_elements(rewritten, written)


def test_channels_are_tiled_along_the_lines_of_pictures_of_any_size():
    def body(height, width, channels):
        picture = tf.random.stateless_normal([height, width, channels], [1, 2])
        picture.set_shape([None, None, 3])
        return tf.constant([1.0, 2.0, 3.0]) / (picture - tf.constant([[[0.1, 0.2, 0.3]]]))

    written = slices([2, 0, 3, 4], [3, 2, 0, 5], [3, 3, 3, 1]).map(as_written(body))
    rewritten = apply("tile-channels", written, verify=False)
    assert [op.outputs[0].shape.rank for op in rewritten.root.function.ops if op.type == "Sub"] == [2]
    assert_same_elements(rewritten, written, tolerance=0)

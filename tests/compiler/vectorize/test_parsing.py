import numpy as np
import pytest
import tensorflow as tf
from support.oracle import assert_batches, assert_both_fail, function_of, noise, split_of, whole
from support.varying import assert_same_rows, texts

from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.vectorize.prepare.steps import prepare

io = tf.io


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        feature = message.features.feature[name]
        if values is not None:
            kind = {bytes: "bytes_list", float: "float_list"}.get(type(next(iter(values), 0)), "int64_list")
            getattr(feature, kind).value.extend(values)
    return message.SerializeToString()


def record(i):
    optional = {"weight": [i / 2]} if i % 2 else {"weight": None} if i == 4 else {}
    varying = {"ids": list(range(i, i + i % 4 * 2))} if i else {}
    return example(label=[i], box=[i + 0.5, 1.0, 2.0, 3.0], name=[("é" * i).encode()], **optional, **varying)


RECORDS = texts(*map(record, range(7)))
FIXED = {
    "label": io.FixedLenFeature([], tf.int64),
    "box": io.FixedLenFeature([2, 2], tf.float32),
    "name": io.FixedLenFeature([1], tf.string),
    "weight": io.FixedLenFeature([], tf.float32, default_value=-1.0),
}


def test_fixed_features_keep_their_shapes_and_defaults():
    assert_batches(lambda r: (io.parse_single_example(r, FIXED), io.parse_example([r, r], FIXED)), RECORDS)


def test_features_of_varying_length_are_not_padded_to_their_neighbours():
    def body(r):
        sparse = io.parse_single_example(r, {"ids": io.VarLenFeature(tf.int64), **FIXED})["ids"]
        kinds = (
            io.RaggedFeature(tf.int64),
            io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
            io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True, default_value=9),
        )
        others = [io.parse_single_example(r, {"ids": kind, **FIXED})["ids"] for kind in kinds]
        return tf.sparse.to_dense(tf.cast(sparse, tf.int32)), sparse.indices, sparse.dense_shape, others

    assert_same_rows(body, RECORDS)


def test_the_first_op_for_a_single_example_batches_too():
    def body(r):
        return tf.raw_ops.ParseSingleExample(
            serialized=r,
            dense_defaults=[tf.constant([], tf.int64)],
            num_sparse=1,
            sparse_keys=["ids"],
            dense_keys=["label"],
            sparse_types=[tf.int64],
            dense_shapes=[[]],
        )

    assert_same_rows(body, RECORDS)


@pytest.mark.parametrize(
    "schema",
    [
        {"weight": io.FixedLenFeature([], tf.float32)},
        {"box": io.FixedLenFeature([3], tf.float32)},
        {"ids": io.RaggedFeature(tf.float32)},
        {"ids": io.FixedLenSequenceFeature([4], tf.int64, allow_missing=True)},
    ],
    ids=["missing", "wrong-size", "wrong-type", "half-a-step"],
)
def test_a_feature_that_does_not_fit_is_still_an_error(schema):
    assert_both_fail(
        lambda r: [
            tf.size(x) + tf.cast(tf.reduce_sum(x), tf.int32)
            for x in io.parse_single_example(r, schema).values()
        ],
        RECORDS,
    )


LINES = texts(*(f'{i};"a;{"ü" * i}";{"?" if i % 2 else i / 4};x' for i in range(7)))


def test_csv_rows_are_parsed_with_all_their_options():
    def body(line):
        options = {"field_delim": ";", "na_value": "?", "select_cols": [0, 1, 2]}
        defaults = [tf.constant([], tf.int64), "", -1.0]
        return io.decode_csv(line, defaults, **options), io.decode_csv([line, "1;;2;"], defaults, **options)

    assert_batches(body, LINES)


def test_a_csv_row_with_a_cell_missing_is_still_an_error():
    assert_both_fail(lambda line: io.decode_csv(line, [0, 0]), texts("1,2", "3", "4,5"), match="fields")


BYTES = texts(*(whole(256, size, seed=size, dtype="uint8").tobytes() for size in (8, 0, 12, 4, 4, 16, 8)))
LONG = texts(*(whole(256, size, seed=size, dtype="uint8").tobytes() for size in (14, 20, 14, 16, 18, 14, 30)))
EVEN = texts(*(row.tobytes() for row in whole(256, 7, 12, dtype="uint8")))


def test_strings_of_different_lengths_decode_in_one_batch():
    def body(raw):
        return [io.decode_raw(raw, dtype, end) for dtype in (tf.uint8, tf.int32) for end in (True, False)]

    assert_same_rows(body, BYTES)


def test_padded_decoding_cuts_and_pads_each_string():
    def body(raw):
        return [io.decode_raw(raw, dtype, False, fixed_length=6) for dtype in (tf.uint8, tf.int16)]

    assert_batches(body, BYTES)


def test_a_string_that_ends_inside_a_number_does_not_borrow_from_the_next():
    assert_both_fail(lambda raw: tf.reduce_sum(io.decode_raw(raw, tf.int16)), texts("abc", "d", "ef"))


def unpack_bits(raw):
    bits = tf.cast(io.decode_raw(raw, tf.uint8)[..., None] // np.array([16, 1], "uint8"), tf.int32) % 16
    return tf.reshape(bits, [4, 6])[1:]


def test_a_later_reshape_fixes_the_length_of_decoded_bytes():
    function = prepare(simplify(function_of(unpack_bits, tf.TensorSpec([], tf.string))))
    assert [op.type for op in function.ops if not op.outputs[0].static] == ["DecodeRaw"]
    assert split_of(unpack_bits, EVEN).tail.ops[0].type == "DecodeRaw"
    assert_batches(unpack_bits, EVEN)


@pytest.mark.parametrize("lengths", [(12, 11, 13), (6, 6, 6), (0, 0, 0)])
def test_bytes_that_do_not_fit_their_reshape_are_still_an_error(lengths):
    assert_both_fail(unpack_bits, texts(*("x" * length for length in lengths)))


def test_a_length_that_may_broadcast_is_not_fixed():
    def body(raw):
        return tf.reshape(io.decode_raw(raw, tf.uint8) + np.arange(4, dtype="uint8"), [2, 2])

    assert_batches(body, texts("abcd", "a", "efgh", "z"))


def test_a_reshape_in_a_branch_fixes_nothing():
    def body(raw):
        values = io.decode_raw(raw, tf.uint8)
        return tf.cond(
            tf.size(values) == 4, lambda: tf.reshape(values, [2, 2]), lambda: tf.zeros([2, 2], "uint8")
        )

    assert_batches(body, BYTES)


def label_and_image(record):
    raw = io.decode_raw(record, tf.uint8)
    return raw[0], tf.transpose(tf.reshape(raw[1:13], [3, 2, 2]), [1, 2, 0]), tf.slice(raw, [2], [3])


def test_fields_are_cut_from_records_of_any_sufficient_length():
    assert "GatherV2" not in {op.type for op in split_of(label_and_image, LONG).tail.ops}
    assert_batches(label_and_image, LONG)
    assert_both_fail(label_and_image, texts("x" * 13, "x" * 12, "x" * 14))


def test_a_field_past_the_end_of_a_record_is_short_or_empty():
    def body(record):
        raw = io.decode_raw(record, tf.int16, little_endian=False)
        return raw[3:5], raw[5:], raw[:1]

    assert_same_rows(body, BYTES)
    assert_both_fail(lambda record: io.decode_raw(record, tf.int16)[0], texts("ab", "cde"))


def in_python(x):
    return tf.numpy_function(lambda array: array.reshape(-1)[::-1], [x], tf.float32)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: tf.reshape(tf.tanh(in_python(x) / 2 - 1), [3, 2]),
        lambda x: tf.ensure_shape(tf.tanh(io.parse_tensor(io.serialize_tensor(x), tf.float32) * 2), [2, 3]),
    ],
    ids=["python", "parse-tensor"],
)
def test_arithmetic_on_a_value_of_unknown_rank_is_batched_once_its_shape_is_checked(body):
    arrays = noise(7, 2, 3)
    assert "Tanh" not in {op.type for op in split_of(body, arrays).head}
    prepared = prepare(simplify(function_of(body, tf.TensorSpec([2, 3]))))
    [got] = tf.function(lambda x: replay(prepared, [x]))(arrays[0])
    np.testing.assert_array_equal(got, body(tf.constant(arrays[0])))


@pytest.mark.parametrize("kind", [tf.io.VarLenFeature, tf.io.RaggedFeature])
def test_a_key_that_comes_twice_is_parsed_as_in_a_single_example(kind):
    def record(*numbers):
        feature = tf.train.Feature(int64_list={"value": numbers}) if numbers else tf.train.Feature()
        return tf.train.Example(features={"feature": {"a.b": feature}}).SerializeToString()

    def body(serialized):
        found = tf.io.parse_single_example(serialized, {"a.b": kind(tf.int64)})["a.b"]
        return found.values if kind is tf.io.VarLenFeature else found

    records = [
        record(1),
        record(),
        record(2, 3),
        record(200, 5) + record(),
        record(6) + record(7),
        record(),
        b"",
    ]
    assert_same_rows(body, texts(*records))

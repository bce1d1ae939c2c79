import numpy as np
import pytest
import tensorflow as tf
from support.oracle import assert_batches, assert_both_fail, split_of, whole
from support.varying import assert_same_rows, texts

strings = tf.strings
LINES = texts("The cat, the HAT", "", "  naïve  Café ", ",,a,", "日本語 text", " ", "one")
KINDS = ["cat", "dog", "ant", "dog", "é", "cat", "ant"]
PATHS = texts(*(f"data/{'x/' * (i % 3)}{kind}/{i}.jpg" for i, kind in enumerate(KINDS)))
NUMBERS = texts(*(f"{i},{i / 4},-{i}e2" for i in range(7)))


def each_string(s):
    return (
        strings.lower(s),
        strings.upper(s, "utf-8"),
        strings.strip(s),
        strings.length(s, "UTF8_CHAR"),
        strings.substr(s, 0, 2, "UTF8_CHAR"),
        strings.regex_replace(s, "[aeiou]", "<\\0>"),
        strings.regex_replace(s, tf.constant("t"), tf.constant("")),
        strings.regex_full_match(s, ".*e.*"),
        strings.to_hash_bucket_fast(s, 97),
        strings.to_hash_bucket_strong(s, 97, [1, 2]),
        tf.io.decode_base64(tf.io.encode_base64(s)),
        strings.as_string(strings.length(s), width=3, fill="0"),
        strings.join(["[", s, s], "-"),
    )


def test_ops_on_single_strings_batch():
    assert_batches(lambda s: (each_string(s), each_string(tf.stack([s, "Ü"]))), LINES)


def test_ops_on_single_strings_batch_over_the_words_of_each_line():
    assert_same_rows(lambda s: each_string(strings.split(s)), LINES)


def test_each_example_joins_and_cuts_with_its_own_operands():
    def body(s, n):
        pair, words = tf.stack([s + "xyz", "abc"]), strings.split(s)
        return (
            strings.substr(s + "xyz", n, 2),
            strings.substr(pair, -n, n),
            strings.substr("shared", n, n),
            strings.substr(words + "xyz", n, 1),
            strings.join([pair, s, ["p", "q"]]),
            strings.join([words, s, strings.upper(words)[::-1]]),
            strings.reduce_join(tf.stack([pair, pair]), separator="/"),
            strings.reduce_join(tf.stack([pair, pair]), 0, keepdims=True),
        )

    assert_same_rows(body, LINES, whole(3, 7))


def test_lines_split_as_they_do_alone():
    def body(s):
        several = strings.split(tf.stack([s, "x y"]))
        return (
            strings.split(s),
            strings.split(s, ","),
            strings.split(s, maxsplit=1),
            strings.bytes_split(s),
            strings.unicode_split(s, "UTF-8"),
            strings.unicode_decode_with_offsets(s, "UTF-8"),
            strings.unicode_encode(strings.unicode_decode(s, "UTF-8")[::-1], "UTF-8"),
            several.values,
            several.value_rowids(),
            tf.compat.v1.string_split([s], " ,").values,
        )

    assert_same_rows(body, LINES)


@pytest.mark.parametrize("separator", ["", "--"])
def test_joining_parts_keeps_the_empty_ones(separator):
    def body(s):
        return [strings.reduce_join(strings.split(s, by), separator=separator) for by in (",", None)]

    assert_batches(body, LINES)


def test_ngrams_stay_inside_their_line():
    def body(s):
        words = strings.split(s)
        return (
            strings.ngrams(words, [1, 2]),
            strings.ngrams(words, 3, pad_values=("<", ">")),
            strings.ngrams(words, 3, preserve_short_sequences=True),
        )

    assert_same_rows(body, LINES)


def test_a_label_is_read_from_a_path():
    def body(path):
        parts = strings.split(path, "/")
        return parts[0], parts[-1], tf.argmax(parts[-2] == np.array(["ant", "cat", "dog", "é"]))

    assert_batches(body, PATHS)


def test_splitting_a_line_takes_a_handful_of_ops():
    assert len(split_of(lambda s: strings.split(s, ",")[0], NUMBERS).tail.ops) < 25


def test_numbers_are_read_from_the_parts_of_a_line():
    def body(line):
        numbers = strings.to_number(strings.split(line, ","))
        return numbers[:-1], numbers[-1], strings.to_number(strings.split(line, ",")[0], tf.int64)

    assert_batches(body, NUMBERS)


@pytest.mark.parametrize(
    "body",
    [
        lambda s: strings.split(s, ",")[2],
        lambda s: strings.split(s, ",")[-3],
        lambda s: strings.split(s, ","),
        lambda s: tf.reshape(strings.split(s, ","), [3]),
        lambda s: tf.size(strings.to_number(strings.split(s, ","))),
        lambda s: strings.substr(s, 4, 1),
    ],
    ids=["index", "negative-index", "stacking", "reshape", "only-counted", "substr"],
)
def test_a_missing_or_bad_part_is_still_an_error(body):
    assert_both_fail(body, texts("1,2,3", "4,5", "6,7,8,x"))

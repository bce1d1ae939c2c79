import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import assert_batches, assert_both_fail, noise, split_of, whole
from support.varying import assert_same_rows, texts

layers = keras.layers
WORDS = ["the", "cat", "café", "the cat", "a", "t"]
NAMES = texts("cat", "", "dog", "café", "the", "emu", "cat")
TRIPLES = np.stack([NAMES, NAMES[::-1], np.roll(NAMES, 1)], axis=1)
LINES = texts(
    "The cat, the HAT", "a", "  naïve  café ", "a a a a a a a a", "日本語 cat", "t t t t", "the cat"
)
WORDLESS = texts("the cat", "", "a", "?!", " ", "", "cat")
KEYS, VALUES = tf.constant(WORDS), tf.range(6, dtype=tf.int64)


def called(*functions):
    return lambda x: [function(x) for function in functions]


def test_static_and_mutable_tables_answer_each_example():
    rows = tf.lookup.KeyValueTensorInitializer(KEYS, VALUES)
    mutable = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    dense = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "<empty>", "<deleted>")
    for table in (mutable, dense):
        table.insert(KEYS, VALUES)
    vectors = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 1.0])
    vectors.insert(KEYS, noise(6, 2))
    tables = (tf.lookup.StaticHashTable(rows, -1), mutable, dense, vectors)
    body = called(*(table.lookup for table in tables))
    assert_batches(lambda one, three: (body(one), body(three)), NAMES, TRIPLES)
    assert_same_rows(lambda line: body(tf.strings.split(line)), WORDLESS)


def test_a_vocabulary_table_hashes_unknown_words():
    table = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(KEYS, VALUES), 3)
    assert_same_rows(lambda s: (table.lookup(s), table.lookup(tf.strings.split(s))), LINES)


def test_string_lookups_batch_in_every_mode():
    def lookup(**options):
        return layers.StringLookup(vocabulary=WORDS, **options)

    single = called(lookup(), lookup(num_oov_indices=3, mask_token=""), lookup(output_mode="one_hot"))
    several = called(lookup(output_mode="multi_hot", mask_token=""), lookup(output_mode="count"))
    inverse, hashing = lookup(invert=True), layers.Hashing(5, mask_value="", salt=3)

    def body(one, three):
        return single(one), single(three), several(three), inverse(single(one)[0]), hashing(three)

    assert_batches(body, NAMES, TRIPLES)


def test_numeric_preprocessing_layers_batch():
    of_integers = called(
        layers.IntegerLookup(vocabulary=[1, 3], num_oov_indices=2, mask_token=0),
        layers.IntegerLookup(vocabulary=[1, 3], output_mode="multi_hot"),
        layers.Hashing(3),
        *(layers.CategoryEncoding(5, mode) for mode in ("one_hot", "multi_hot", "count")),
    )
    normalize = layers.Normalization(mean=[0.0, 1.0, 2.0], variance=[1.0, 2.0, 3.0])
    normalize.build([None, 3])
    of_floats = called(
        layers.Discretization([-0.5, 0.2]),
        layers.Discretization([-0.5, 0.2], output_mode="one_hot"),
        normalize,
    )
    assert_batches(lambda i, x: (of_integers(i), of_floats(x)), whole(5, 7, 3, dtype="int64"), noise(7, 3))


def test_a_word_outside_a_closed_vocabulary_is_still_an_error_that_names_it():
    lookup = layers.StringLookup(vocabulary=WORDS, num_oov_indices=0)
    assert_batches(lookup, texts(*WORDS, "a"))
    assert_both_fail(lookup, NAMES[2:], match="dog")


def vectorizer(**options):
    return layers.TextVectorization(vocabulary=WORDS, **options)


def test_text_is_cut_or_padded_to_its_sequence_length():
    words, letters = (vectorizer(output_sequence_length=4, split=by) for by in ("whitespace", "character"))
    assert_batches(called(words, letters), LINES)
    assert_batches(called(words, letters, lambda s: words(s)[0]), WORDLESS[:, None])


def test_tokenizing_takes_few_ops():
    assert len(split_of(vectorizer(output_sequence_length=4), LINES).tail.ops) < 45


def test_text_keeps_its_own_length_without_a_sequence_length():
    words, pairs = vectorizer(), vectorizer(ngrams=2)
    assert_same_rows(lambda s: (words(s), pairs(s), words([s])[0]), np.concatenate([LINES, WORDLESS]))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_bags_of_words_count_their_own_text_only(shape):
    body = called(
        vectorizer(output_mode="multi_hot"),
        vectorizer(output_mode="count", ngrams=2),
        vectorizer(output_mode="tf_idf", idf_weights=np.arange(1.0, 7.0)),
    )
    assert_batches(body, np.concatenate([LINES, WORDLESS]).reshape(-1, *shape))


def test_a_single_text_without_words_gives_no_tokens_as_in_keras():
    tokenize = vectorizer(output_sequence_length=4)
    assert_both_fail(tokenize, WORDLESS)
    assert_batches(lambda s: tf.reduce_sum(tokenize(s) + 1), WORDLESS)

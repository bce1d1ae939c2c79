import collections
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, assert_same_elements, parts

import tfspeed
from tfspeed.compiler.analysis.generators import FETCH, LEAD
from tfspeed.compiler.ir import walk

Pair = collections.namedtuple("Pair", "left right")
NUMBER, TEXT = tf.TensorSpec([], tf.uint8), tf.TensorSpec([], tf.string)
ROWS = {
    "tuples": (
        (tf.TensorSpec([2]), NUMBER, TEXT),
        [(np.ones(2), 300, "é"), ([1, 2**60 + 1], 2.9, b"a\0"), (tf.zeros(2), True, np.str_("b"))] * 3,
    ),
    "dictionaries": ({"b": NUMBER, "a": TEXT}, [{"a": "x", "b": 1}, collections.OrderedDict(b=2, a="y")] * 2),
    "zeros at the end": (TEXT, [np.bytes_(b"a\0"), np.str_("b\0"), "c\0"]),
    "nested": (Pair(NUMBER, (NUMBER, TEXT)), [Pair(n, (n + 1, "x")) for n in range(5)]),
    "open shapes": (tf.TensorSpec([None], tf.int32), [[1], [2, 3], np.arange(6)[::2], []]),
}


def fetch_of(rewritten):
    return next(
        (stage.number(FETCH), stage.number(LEAD))
        for stage in walk(rewritten.root)
        if FETCH in stage.arguments
    )


def on_demand(dataset):
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def outcomes(dataset):
    """Each element or the type of each error, to the end."""
    iterator, found = iter(dataset), []
    while True:
        try:
            found.append([part.tolist() for part in parts(next(iterator))])
        except StopIteration:
            return found
        except tf.errors.OpError as error:
            found.append(type(error))


@pytest.mark.parametrize("kind", ROWS)
def test_rows_are_converted_as_tensorflow_converts_them(kind):
    spec, rows = ROWS[kind]
    written = Dataset.from_generator(lambda: rows, output_signature=spec).padded_batch(2)
    rewritten = apply("fetch-rows", written)
    assert fetch_of(rewritten)[0] == (1 if kind == "open shapes" else 2)
    assert_same_elements(rewritten, written, epochs=2, tolerance=0)


@pytest.mark.parametrize(
    ("between", "fetch"),
    [
        (lambda rows: rows.map(lambda n: n + 1).shuffle(6, seed=1), (4, 5)),
        (lambda rows: rows.filter(lambda n: n % 3 > 0), (1, 0)),
    ],
    ids=["a shuffle", "a filter"],
)
def test_the_generator_has_got_just_as_far_after_each_batch(between, fetch):
    def progress(change):
        made = []
        rows = Dataset.from_generator(
            lambda: (made.append(n) or n for n in range(23)), output_signature=NUMBER
        )
        dataset = change(on_demand(between(rows).batch(4)))
        return dataset, [(batch.numpy().tolist(), len(made)) for batch in dataset]

    rewritten, ours = progress(lambda dataset: apply("fetch-rows", dataset))
    assert fetch_of(rewritten) == fetch
    assert ours == progress(lambda dataset: dataset)[1]


@pytest.mark.parametrize(
    "between",
    [lambda rows: rows.repeat(2), lambda rows: rows.prefetch(1), lambda rows: rows.map(lambda n: n + 1)],
    ids=["a repeat", "a prefetch", "a map that tf.data runs ahead"],
)
def test_no_chunk_reaches_into_the_next_batch(between):
    written = between(Dataset.from_generator(lambda: range(7), output_signature=NUMBER)).batch(4)
    assert fetch_of(apply("fetch-rows", written, verify=False)) == (1, 0)


@pytest.mark.parametrize("bad", [KeyError(), ([1, 2], "x"), (1, pathlib.Path()), (1,), ("n/a", "x")], ids=str)
def test_a_bad_row_raises_its_error_in_its_place(bad):
    def generate():
        for row in [(1, "a"), (2, "b"), (3, "c"), (4, "d"), bad, (5, "e"), (6, "f")]:
            if isinstance(row, Exception):
                raise row
            yield row

    written = on_demand(Dataset.from_generator(generate, output_signature=(NUMBER, TEXT)).batch(3))
    expected = outcomes(written)
    assert isinstance(expected[1], type)
    assert outcomes(apply("fetch-rows", written, verify=False)) == expected


def test_a_generator_whose_strings_cannot_be_made_up_is_left_unread():
    calls = []
    unused = Dataset.from_generator(lambda: calls.append(1) or ["a"], output_signature=TEXT)
    written = Dataset.zip(Dataset.from_tensors("1"), unused).map(lambda text, _: tf.strings.to_number(text))
    assert tfspeed.optimize(written) is written
    assert not calls

"""Test the batching of results whose length differs from one example to the next."""

import numpy as np
import tensorflow as tf

from support.oracle import as_written, assert_close, function_of
from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.vectorize.call import RaggedBatch, Stacked, stack
from tfspeed.compiler.vectorize.interpreter import Interpreter
from tfspeed.compiler.vectorize.prepare.steps import prepare


def texts(*items):
    return np.array([item.encode() if isinstance(item, str) else item for item in items], object)


def prepared(body, *arrays):
    return prepare(simplify(function_of(body, *tf.data.Dataset.from_tensor_slices(arrays).element_spec)))


def batched_results(function, batch):
    size = tf.shape(batch[0])[0]
    return Interpreter(size).run_body(function, [Stacked(tensor) for tensor in batch], size)


def assert_same_rows(body, *arrays, size=3):
    """All of `body` batches, and each example gets what it got before: in a batch, and prepared alone."""
    function = prepared(body, *arrays)
    examples = tf.data.Dataset.from_tensor_slices(arrays)

    @as_written
    def on_batch(*batch):
        return tuple(
            tf.RaggedTensor.from_row_lengths(result.values, result.lengths)
            if isinstance(result, RaggedBatch)
            else stack(result, tf.shape(batch[0])[0])
            for result in batched_results(function, batch)
        )

    got = []
    for batch in examples.batch(size).map(on_batch):
        got.extend(zip(*map(_each, batch), strict=True))
    both = examples.map(
        as_written(lambda *row: (tuple(tf.nest.flatten(body(*row))), tuple(replay(function, row))))
    )
    for in_batch, (expected, alone) in zip(got, both.as_numpy_iterator(), strict=True):
        for first, second, reference in zip(in_batch, alone, expected, strict=True):
            assert_close(np.asarray(first, _type_of(reference)), np.asarray(reference, _type_of(reference)))
            assert_close(second, reference)


def _type_of(reference):
    return object if isinstance(reference, bytes) else None


def _each(result):
    if isinstance(result, tf.RaggedTensor):
        return np.split(result.values.numpy(), result.row_splits.numpy()[1:-1])
    return list(result.numpy())

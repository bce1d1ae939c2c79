"""Apply passes without timing anything, and compare datasets."""

import numpy as np
import tensorflow as tf

from support.oracle import assert_close
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import Segment, Version, lower_checked
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import describe
from tfspeed.experiment.budget import Budget
from tfspeed.internals.data.datasets import Optimized
from tfspeed.optimized.epochs import optimized

Dataset = tf.data.Dataset
DIRECT = AccessPattern(direct=True, epochs=10)


def slices(*arrays):
    return Dataset.from_tensor_slices(arrays[0] if len(arrays) == 1 else arrays)


class _NeverTakenOver(Optimized):
    """The pipeline as written would take over at an error, and hide a rewrite's fault."""

    def __iter__(self):
        return self._start() if tf.executing_eagerly() else super().__iter__()


def apply(names, dataset, reader=DIRECT, verify=True, takeover=False):
    """The rewritten dataset, with its `shape` and the `codes` of the refusals. It has passed verification."""
    lifted = lift(dataset)
    prober, version = Prober(Budget(600)), Version(lifted.root)
    segment = Segment(lifted, reader, prober, Verifier(lifted.root, prober), lifted.root.tag, None)
    for name in names.split():
        version = segment.apply(name, version) or version
    root, codes = version.root, {refusal.code for group in segment.refusals.values() for refusal in group}
    if verify:
        segment.verifier.check(root)
    result = optimized(root, lower_checked(root, lifted), lifted)
    if not takeover:
        result.__class__ = _NeverTakenOver
    result.shape, result.codes, result.root = describe(root), codes, root
    return result


def parts(element):
    flat = []
    for part in tf.nest.flatten(element, expand_composites=False):
        if isinstance(part, Dataset):
            flat.extend(piece for inner in part for piece in parts(inner))
        elif part is not None:
            flat.extend(np.asarray(t.numpy()) for t in tf.nest.flatten(part, expand_composites=True))
    return flat


def assert_same_elements(got, expected, epochs=1, tolerance=1e-5):
    assert got.element_spec == expected.element_spec
    assert got.cardinality() == expected.cardinality()
    for _ in range(epochs):
        pairs = list(zip(list(got), list(expected), strict=True))
        assert pairs
        for ours, theirs in pairs:
            for part, reference in zip(parts(ours), parts(theirs), strict=True):
                assert_close(part, reference, tolerance)


def assert_rewrites(names, build, shape, epochs=2, reader=DIRECT):
    """`build` is called twice, so that neither version moves the other's seeds."""
    rewritten = apply(names, build(), reader)
    assert rewritten.shape == shape
    assert_same_elements(rewritten, build(), epochs)
    return rewritten


def epoch(dataset):
    """One pass, as one array for each component."""
    return [np.concatenate(column) for column in zip(*map(parts, dataset), strict=True)]

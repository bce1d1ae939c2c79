"""Apply passes without timing anything, and compare datasets."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from support.oracle import assert_close
from tfspeed.autotune.cache_survey import survey
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import current_target
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import compile
from tfspeed.compiler.ir.stages import describe
from tfspeed.experiment.budget import Budget
from tfspeed.optimized.dataset import CompiledDataset
from tfspeed.optimized.epochs import optimized

Dataset = tf.data.Dataset
DIRECT = AccessPattern(direct=True, epochs=10)


def slices(*arrays):
    return Dataset.from_tensor_slices(arrays[0] if len(arrays) == 1 else arrays)


class _NeverTakenOver(CompiledDataset):
    """The pipeline as written would take over at an error, and hide a rewrite's fault."""

    def __iter__(self):
        return self._start() if tf.executing_eagerly() else super().__iter__()


def steady_survey(site, prober):
    """Sizes are measured, but each op counts as a millisecond, however busy the machine is."""
    measured = survey(site, prober)
    return measured and replace(measured, cuts=[replace(c, seconds=1e-3 * len(c.ops)) for c in measured.cuts])


def compiled(names, source, access=DIRECT, prober=None, **target):
    """The IR after these passes, each followed by the checker. `target` overrides facts of this machine."""
    prober = prober or Prober(Budget(600))
    machine = replace(current_target(prober.allocator), **target)
    return compile(
        source, names.split(), access, machine, lambda site: steady_survey(site, prober), check=True
    )


def apply(names, dataset, access=DIRECT, verify=True, takeover=False, memory=None, **target):
    """The rewritten dataset, with its `shape` and the `codes` of the refusals. It has passed verification."""
    prober = Prober(Budget(600), allocator=Allocator(memory))
    version = compiled(names, dataset, access, prober, **target)
    if verify:
        Verifier(version.lifted.root, prober).check(version.root)
    result = optimized(
        version, lower_checked(version.root, version.lifted, prober.allocator), prober.allocator
    )
    if not takeover:
        result.__class__ = _NeverTakenOver
    result.shape, result.root, result.storages = (
        describe(version.root),
        version.root,
        result.compilation.storages,
    )
    result.codes = {refusal.code for group in version.refusals.values() for refusal in group}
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


def assert_rewrites(names, build, shape, epochs=2, access=DIRECT):
    """`build` is called twice, so that neither version moves the other's seeds."""
    rewritten = apply(names, build(), access)
    assert rewritten.shape == shape
    assert_same_elements(rewritten, build(), epochs)
    return rewritten


def epoch(dataset):
    """One epoch, as one array for each component."""
    return [np.concatenate(column) for column in zip(*map(parts, dataset), strict=True)]

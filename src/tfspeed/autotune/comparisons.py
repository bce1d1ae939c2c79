"""Name a comparison by all that goes into it, so that an equal one need not be made again."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.caching.identity import identity
from tfspeed.compiler.analysis.reuse import exact_name
from tfspeed.compiler.ir import Function, Opaque, Source, Stage
from tfspeed.internals.data import datasets
from tfspeed.internals.data.dataset_kinds import HIDDEN
from tfspeed.internals.data.datasets import Element
from tfspeed.internals.graph import resources

_MOST_BYTES = 64 << 20  # Hashing more would take longer than comparing.


class _UnknownInput(Exception):
    """The comparison depends on something whose contents cannot be seen, or are too large to hash."""


def comparison_name(
    written: Sequence[Stage],
    rewritten: Sequence[Stage],
    samples: Mapping[int | None, Sequence[Element]],
    prober: Prober,
) -> bytes | None:
    """Return a hash of two stretches and of the sample that both read, or None if they have hidden inputs."""
    digest, size = hashlib.sha256(), 0
    stages = (part for stage in (*written, *rewritten) for part in _stage(stage, prober))
    try:
        for part in itertools.chain(stages, _setting([len(written), *samples, *samples.values()])):
            encoded = part if isinstance(part, bytes) else repr(part).encode()
            if (size := size + len(encoded)) > _MOST_BYTES:
                return None
            digest.update(len(encoded).to_bytes(8, "little") + encoded)
    except _UnknownInput:
        return None
    return digest.digest()


def _stage(stage: Stage, prober: Prober) -> Iterator[object]:
    if isinstance(stage, Opaque) or barriers.is_barrier(stage):
        raise _UnknownInput
    yield stage.op, stage.tag, stage.length, stage.direct, stage.spec, [source.tag for source in stage.inputs]
    for name, value in sorted(stage.arguments.items()):
        yield name
        yield from _setting(value)
    for name, function in sorted(stage.functions.items()):
        yield name, _function(function)
    if isinstance(stage, Source):
        if stage.op == "RangeDataset":
            yield from _setting(prober.sample(stage, 2, seconds=1))
        elif tensors := datasets.source_tensors(stage.owner):
            yield from _setting(list(tensors))
        else:
            raise _UnknownInput


def _function(function: Function) -> object:
    caches = [op.cache.body for op in function.all_ops() if op.cache]
    # The state of a seed only picks the draws, which are equal in both versions.
    handles = (h for f in (function, *caches) for h in f.captures if h.dtype == tf.resource)
    contents = "" if all(map(resources.is_seed_variable, handles)) else identity(function)
    if contents is None or (name := exact_name(function, _MOST_BYTES)) is None:
        raise _UnknownInput
    return name, contents


def _setting(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        yield len(value)
        for part in value:
            yield from _setting(part)
    elif isinstance(value, tf.Tensor) and value.dtype not in (tf.resource, tf.variant):
        if value.shape.num_elements() * value.dtype.size > _MOST_BYTES:
            raise _UnknownInput
        yield value.dtype, value.shape
        array = np.asarray(value.numpy(), value.dtype.as_numpy_dtype)
        yield from array.flat if value.dtype == tf.string else [array.tobytes()]
    elif value is None or isinstance(value, bool | int | float | str | bytes | np.number | tf.DType):
        yield (value,)
    elif value is HIDDEN:
        yield "hidden"  # A probe leaves it out.
    else:
        raise _UnknownInput

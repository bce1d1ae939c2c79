"""Every entry of the lists of safe ops, measured on this TensorFlow's kernels."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from support.fuzzing.random_arithmetic import odd_numbers
from support.oracle import as_written, assert_batches, function_of, noise
from support.pipelines import epoch, slices

from tfspeed.compiler.analysis.numerics import kernels
from tfspeed.compiler.analysis.numerics.kernels import (
    SELECTING,
    STEEP_AT_ZERO,
    ULPS,
    ErrorBound,
    kernel_error,
)
from tfspeed.compiler.analysis.numerics.ranges import Ranges, full_range
from tfspeed.compiler.backend.lower import build
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.ops import computes_with_floats
from tfspeed.internals.graph import graphs

EXACT = (kernels.ANYWHERE | {"FloorDiv", "FloorMod"}) & families.ELEMENTWISE - {"Cast"}
CLOSE = (ULPS.keys() | SELECTING | {"Sign"}) & families.ELEMENTWISE - {"ComplexAbs"}


@functools.cache
def numbers(dtype):
    """Two rows: every pair of odd numbers, random ones of any size, and those where `exp` overflows."""
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp(random.uniform(np.log(limits.tiny), np.log(limits.max), (2, 800)))
    spread = [
        sizes * random.choice([-1, 1], sizes.shape),
        *(random.uniform(-n, n, (2, 800)) for n in (1, 12, 120)),
    ]
    edge = np.log(limits.max) * (1 + np.arange(-20, 20) * limits.eps / 2)
    pairs = np.transpose(list(itertools.product(odd_numbers(dtype), repeat=2)))
    columns = np.concatenate([pairs, *spread, [edge, edge]], axis=1, dtype=dtype, casting="unsafe")
    return np.pad(columns, [(0, 0), (0, -columns.shape[1] % 64)])


def kernel(name):
    count = 1 if name in families.UNARY else 2
    return lambda *x: (
        tf.compat.v1.get_default_graph().create_op(name, x[:count], attrs=typed(x[0])).outputs[0]
    )


def typed(tensor):
    return {"T": graphs.AttrValue(type=tensor.dtype.as_datatype_enum)}


@functools.cache
def results(dtype, way):
    """Of all the elementwise kernels at once, by name."""
    names = sorted(EXACT | CLOSE)
    columns = list(map(tf.constant, numbers(dtype)))

    def every(x, y):
        return [kernel(name)(x, y) for name in names]

    def one_by_one(x, y):
        specs = [value.spec for value in function_of(every, *[tf.TensorSpec([], dtype)] * 2).results]
        return graphs.for_each_at_once(every, [x, y], specs)

    run = one_by_one if way == "one by one" else every
    return dict(
        zip(names, tf.function(run, autograph=False, jit_compile=way == "xla")(*columns), strict=True)
    )


def assert_within(error, got, expected, given):
    got, expected = np.asarray(got, "float64"), np.asarray(expected, "float64")
    with np.errstate(all="ignore"):
        near = abs(got - expected) <= error.absolute + error.relative * abs(expected)
    tiny = np.finfo(given.dtype).tiny
    same = (near & np.isfinite(expected)) | (got == expected) | (np.isnan(got) & np.isnan(expected))
    if error.zeros:
        same |= (abs(got) < tiny) & (abs(expected) < tiny)
    else:
        same &= np.isnan(got) | (np.signbit(got) == np.signbit(expected))
    assert same.all(), list(zip(given.T[~same].tolist(), got[~same], expected[~same], strict=True))[:5]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", sorted(EXACT))
def test_an_exact_op_gives_the_same_bits_at_any_place_and_in_xla(name, dtype):
    for way in ("vector", "xla") if name in kernels.ANYWHERE else ("vector",):
        got, expected = results(dtype, way)[name], results(dtype, "one by one")[name]
        assert_within(ErrorBound(zeros=False), got, expected, numbers(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", sorted(CLOSE))
def test_another_kernel_stays_within_the_listed_error(name, dtype):
    function = function_of(kernel(name), *[tf.TensorSpec([], dtype)] * 2)
    given, limits = numbers(dtype), np.finfo(dtype)
    # Only the bound is asked for, and so with operands for which there is one.
    tame = replace(full_range(tf.as_dtype(dtype)), low=0, high=2, infinite=False, subnormal=False)
    error = kernel_error(function.ops[0], Ranges(function, [tame, tame]), no_subnormals=True)
    expected = np.asarray(results(dtype, "one by one")[name])
    covered = np.ones(given.shape[1], bool)
    if name in STEEP_AT_ZERO:
        covered &= ((abs(given) >= limits.tiny) | (given.view(f"int{limits.bits}") << 1 == 0)).all(axis=0)
    if name == "Pow":
        covered &= abs(expected) < limits.max / 2
    for way in ("vector", "xla"):
        # `fuse` puts NaN back into these.
        kept = covered & ~(np.isnan(given).any(axis=0) & (way == "xla" and name in SELECTING))
        assert_within(error, np.asarray(results(dtype, way)[name])[kept], expected[kept], given[:, kept])


@pytest.mark.parametrize("source", ["float32", "float64", "int32", "int64", "uint32", "uint64", "float16"])
def test_a_batch_is_cast_as_its_examples_are(source):
    spread = np.random.default_rng(0).integers(0, 2**63, 300) >> np.arange(300) % 64
    with np.errstate(all="ignore"):
        given = np.concatenate([odd_numbers(source), spread.astype(source)])
    targets = [
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "bool",
        "uint8",
        "int16",
        "int32",
        "int64",
        "uint64",
    ]

    def body(x):
        return [tf.cast(tf.cast(x, to), "float32" if to == "bfloat16" else to) for to in targets]

    assert_batches(body, given, size=64, tolerance=0)


def transformed(image):
    matrix = tf.concat([image[0, :2, 0] + 1, [0.3], image[1, :2, 0], [0.7, 0, 0]], 0)[None]
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=image[None], transforms=matrix, output_shape=[7, 9], fill_value=0.0, interpolation="BILINEAR"
    )


BY_EXAMPLE = {
    "resize": lambda x: [
        tf.image.resize(x, [5, 13], way) for way in ("bilinear", "bicubic", "area", "lanczos3")
    ],
    "crop": lambda x: tf.image.crop_and_resize(x[None], tf.abs(x[0, :4, 0])[None], [0], [5, 3]),
    "transform": transformed,
    "colours": lambda x: [
        tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(tf.abs(x))),
        *(
            adjust(x, 0.3)
            for adjust in (tf.image.adjust_hue, tf.image.adjust_saturation, tf.image.adjust_contrast)
        ),
        tf.image.adjust_contrast(x, x[0, 0, 0]),
    ],
    "fourier": lambda x: [
        tf.signal.irfft(tf.signal.rfft(tf.reshape(x, [-1]), [256])),
        tf.signal.rfft(tf.transpose(x), [32]),
        tf.signal.rfft2d(tf.transpose(x)),
        tf.signal.fft(tf.complex(x[..., 0], x[..., 1])),
    ],
    "scan": lambda x: [scan(x, axis) for scan in (tf.cumsum, tf.math.cumprod) for axis in range(3)],
    "scatter": lambda x: [
        tf.math.unsorted_segment_sum(x, np.arange(11) % 2, 2),
        tf.scatter_nd(np.arange(11)[:, None] % 2, x, [2, 9, 3]),
    ],
    "reduce": lambda x: [
        reduce(values, axes)
        for reduce in (tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.math.reduce_euclidean_norm)
        for values in (x, tf.tile(x, [13, 1, 1]), tf.tile(x, [16, 6, 1]))
        for axes in (None, [1, 2], -1)[: 3 if values is x else 1]
    ],
    "whole registers": lambda x: [
        f(tf.abs(x[:8, :2])) for f in (tf.math.log, tf.exp, tf.sin, lambda y: y**2.2)
    ],
}


@pytest.mark.parametrize("kind", BY_EXAMPLE)
def test_what_is_listed_as_the_same_in_a_batch_has_the_same_bits(kind):
    function = lift(slices(noise(1, 11, 9, 3)).map(as_written(BY_EXAMPLE[kind]))).root.function
    ranges = Ranges(function, [full_range(tf.float32)])
    assert [op.type for op in function.ops if not kernels.same_in_a_batch(op, ranges)] == []
    assert_batches(BY_EXAMPLE[kind], noise(19, 11, 9, 3), size=9, tolerance=0)


@pytest.mark.parametrize("kind", [*BY_EXAMPLE, "elementwise"])
def test_what_is_listed_as_the_same_in_a_direct_call_has_the_same_bits(kind):
    def elementwise(x):
        return [kernel(name)(x, -x[::-1]) for name in sorted(EXACT | CLOSE - {"Sign"})]

    rows = slices(noise(3, 11, 9, 3) if kind in BY_EXAMPLE else numbers("float32"))
    written = rows.map(as_written(BY_EXAMPLE.get(kind, elementwise)))
    stage = lift(written).root
    assert all(map(kernels.same_without_onednn, filter(computes_with_floats, stage.function.ops)))
    direct = build(replace(stage, direct=True), [rows])
    for got, expected in zip(epoch(direct.batch(3)), epoch(written.batch(3)), strict=True):
        np.testing.assert_array_equal(got, expected)

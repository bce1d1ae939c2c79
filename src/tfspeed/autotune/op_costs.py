"""Measure what each op of a probe costs, with clock readings that are written between its ops.

TensorFlow's profiler cannot do this for a search: it logs, and the job may want the only one.
"""

import collections
import contextlib
import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis.caching.region import is_costly
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Function, Op, Stage, Value, families, walk
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets, outlines
from tfspeed.internals.graph import own_python
from tfspeed.machine.cpu import usable_cores

_SMALL = 256  # numbers, on which a simple op costs no more than reading the clock
_MOST_OPS = 1 << 14  # that one key of the table tells apart; its other bits are the time
_OUTLIER = 4  # times an op's median, from which on its thread must have been held up
_TIME_SLICE = 3e-3  # seconds, after which a busy machine gives another thread its turn
_numbers = itertools.count()


class OpClock:
    """Writes clock readings into functions, and collects them while those run."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        # A function in a branch can capture nothing, so each finds the table by its name.
        self._table = Op("MutableHashTableV2", (), ()).with_attrs(
            shared_name=f"tfspeed_op_clock_{next(_numbers)}", key_dtype=tf.int64, value_dtype=tf.float64
        )

    def timed(self, function: Function) -> Function:
        """Return the function with its ops run one after the other, each between two readings."""
        ops: list[Op] = []
        laps: list[tuple[int, Value, Value]] = []

        def add(op: Op) -> Op:
            ops.append(replace(op, after=op.after | {earlier.done for earlier in ops[-1:]}))
            return op

        for op in function.ops:
            if not _is_worth_timing(op) or len(self._ops) == _MOST_OPS:
                add(op)
                continue
            self._ops.append(op)
            number, [start] = len(self._ops) - 1, add(_reading()).outputs
            add(op.with_bodies(self.timed) if _is_looked_into(op) else op)
            laps.append((number, start, add(_reading()).outputs[0]))
        return replace(function, ops=(*ops, *self._noting(laps))) if laps else function

    def _noting(self, laps: Sequence[tuple[int, Value, Value]]) -> list[Op]:
        ops: list[Op] = []

        def add(kind: str, dtype: tf.DType, *inputs: Value, **attrs: object) -> Value:
            ops.append(Op(kind, inputs, (Value(dtype, tf.TensorShape([len(laps)])),)).with_attrs(**attrs))
            return ops[-1].outputs[0]

        numbers, *readings = zip(*laps, strict=True)
        starts, ends = (add("Pack", tf.float64, *each, T=tf.float64, N=len(laps)) for each in readings)
        seconds = add("Sub", tf.float64, ends, starts, T=tf.float64)
        bits = add("Bitcast", tf.int64, starts, T=tf.float64, type=tf.int64)
        moments = add("Mul", tf.int64, bits, Value.of(_MOST_OPS, tf.int64), T=tf.int64)
        keys = add("AddV2", tf.int64, moments, Value.of(numbers, tf.int64), T=tf.int64)
        table = replace(self._table, outputs=(Value(tf.resource, tf.TensorShape([])),), done=object())
        insert = Op("LookupTableInsertV2", (*table.outputs, keys, seconds), ())
        return [*ops, table, insert.with_attrs(Tin=tf.int64, Tout=tf.float64)]

    def laps(self) -> dict[object, list[float]]:
        """Return the seconds of each call of each op, by its `done`, and forget them."""
        with tf.device("/CPU:0"):
            table = tf.raw_ops.MutableHashTableV2(
                **{name: self._table.attr(name) for name in self._table.attrs}
            )
            keys, seconds = tf.raw_ops.LookupTableExportV2(
                table_handle=table, Tkeys=tf.int64, Tvalues=tf.float64
            )
            tf.raw_ops.DestroyResourceOp(resource=table)
        found = collections.defaultdict[object, list[float]](list)
        for key, taken in sorted(zip(keys.numpy().tolist(), seconds.numpy().tolist(), strict=True)):
            found[self._ops[key % _MOST_OPS].done].append(taken)
        return found


def seconds_of_ops(stage: Stage, laps: Mapping[object, Sequence[float]], given: float = 1) -> dict[Op, float]:
    """Return the mean seconds of the stage's ops for one of at least so many elements `given`."""
    ops = [op for op in stage.all_ops() if op.done in laps]
    calls = max([given, *(len(laps[op.done]) for op in ops)])
    own = (op for op in ops if not _is_looked_into(op))
    return {op: _typical(laps[op.done]) * len(laps[op.done]) / calls for op in own}


def costs_of_ops(end: Stage, prober: Prober, seconds: float, most: int = 200) -> dict[Op, float]:
    """Return the seconds that the ops of a pipeline take for one of its elements, from a short reading."""
    clock, options, stopwatch = OpClock(), tf.data.Options(), Stopwatch(seconds, most=most)
    # With more threads than cores, an op would be charged with the turns of others.
    options.threading.private_threadpool_size = usable_cores()
    options.threading.max_intra_op_parallelism = 1
    used = time.process_time()
    try:
        with contextlib.suppress(tf.errors.OpError):
            elements = datasets.flat_iterator(prober.for_profiling(end, clock.timed).with_options(options))
            collections.deque(stopwatch.over(elements), maxlen=0)
            del elements
    finally:
        laps = _without_waits(clock.laps(), time.process_time() - used)
    weights = {stage: (batch_size(end) or 1) / (batch_size(stage) or 1) for stage in walk(end)}
    return {
        op: taken * weight
        for stage, weight in weights.items()
        for op, taken in seconds_of_ops(stage, laps, weight * max(len(stopwatch.laps), 1)).items()
    }


def _without_waits(laps: Mapping[object, list[float]], cpu_seconds: float) -> dict[object, list[float]]:
    """Shorten the laps of long ops, none of which is free of the turns of other processes."""
    running = min(cpu_seconds / (sum(map(sum, laps.values())) or 1), 1)
    is_long = {op for op, each in laps.items() if statistics.median_low(each) > _TIME_SLICE}
    return {op: [lap * running for lap in each] if op in is_long else each for op, each in laps.items()}


def _typical(laps: Sequence[float]) -> float:
    # The first call may also compile or allocate.
    later = laps[1:] or laps
    return max(float(np.minimum(later, _OUTLIER * statistics.median_low(later)).mean()), 0.0)


def _reading() -> Op:
    now = Value(tf.float64, tf.TensorShape([]))
    if not outlines.must_repeat_exactly():
        return Op("Timestamp", (), (now,))
    # TensorFlow then refuses to read its own clock.
    return Op("PyFunc", (), (now,)).with_attrs(
        token=own_python.token_of(time.time), Tin=[], Tout=[tf.float64]
    )


def _is_worth_timing(op: Op) -> bool:
    if op.type in families.SHAPE_QUERIES | families.CHECKS or op.type in (
        "Identity",
        "EnsureShape",
        "Reshape",
    ):
        return False
    sizes = (value.shape.num_elements() for value in (*op.inputs, *op.outputs))
    return _is_looked_into(op) or is_costly(op) or any(size is None or size > _SMALL for size in sizes)


def _is_looked_into(op: Op) -> bool:
    """Return whether the ops of its functions are timed in its place. A loop or a look-up counts as one."""
    is_open = op.type in families.BRANCHES | families.CALLS | families.DATASET_BUILDERS and op.cache is None
    return is_open and bool(op.bodies) and not any(body.compiled for body in op.bodies)

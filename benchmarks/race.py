"""Race tfspeed.optimize of a plain pipeline against the versions tuned without it.

Times whole epochs after a first one, the versions taking turns, and compares medians.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from benchmarks.results import Result
from benchmarks.workloads.workload import AUTO, Workload
from tfspeed.training.step.runner import iterator_of

ROUNDS = 9
SLOW_ROUNDS = {"plain": 3, "autotuned": 3}  # these take long to time, and no target depends on them
SAMPLE_SECONDS = 0.4
MEAN_TARGET = 2.5  # over all the workloads; each has a target of its own too
SEARCH_TARGET = 10  # seconds, for the median
RECORD_TARGET = 0.95

Census = tuple[list[list[tuple[int, ...]]], np.ndarray]


def epoch_seconds(dataset: tf.data.Dataset) -> float:
    """Every version is spared the wait for tf.data's autotuner after an epoch, as tfspeed's own is."""
    start, epochs = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < SAMPLE_SECONDS:
        for _ in iterator_of(dataset):
            pass
        epochs += 1
    return spent / epochs


def census(dataset: tf.data.Dataset) -> Census:
    """One epoch's batch shapes, and the mean and root mean square of each component."""
    shapes, sums = [], 0.0
    for batch in dataset.as_numpy_iterator():
        parts = [np.asarray(part, "float64") for part in tf.nest.flatten(batch)]
        shapes.append([part.shape for part in parts])
        sums += np.array([[part.size, part.sum(), np.square(part).sum()] for part in parts])
    return shapes, np.stack([sums[:, 1] / sums[:, 0], np.sqrt(sums[:, 2] / sums[:, 0])])


def looks_alike(one: Census, other: Census) -> bool:
    """A coarse check that no speed came from doing less; the traps and the tests hold the fine ones."""
    return one[0] == other[0] and moments_agree(one, other)


def moments_agree(one: Census, other: Census) -> bool:
    return bool(np.all(abs(one[1] - other[1]) <= 0.2 * one[1][1]))


def race(name: str, workload: Workload, optimize: Callable[..., tf.data.Dataset]) -> Result:
    versions = {
        "plain": workload.written(None),
        "autotuned": workload.written(AUTO).prefetch(AUTO),
        "expert": workload.expert,
    }
    if workload.record is not None:
        versions["record"] = workload.record
    written = workload.written(None)
    start = time.perf_counter()
    versions["tfspeed"] = optimize(written, cache=workload.cache)
    search = time.perf_counter() - start

    seen = {label: census(dataset) for label, dataset in versions.items()}
    misses = [
        f"{name}: the {label} version yields other data than the plain one"
        for label in versions
        if not looks_alike(seen["plain"], seen[label])
    ]

    samples: dict[str, list[float]] = {label: [] for label in versions}
    for turn in range(ROUNDS):
        for label, dataset in versions.items():
            if turn < SLOW_ROUNDS.get(label, ROUNDS):
                samples[label].append(epoch_seconds(dataset))
    seconds = {label: statistics.median(times) for label, times in samples.items()}
    seconds.setdefault("record", seconds["expert"])

    lead = seconds["expert"] / seconds["tfspeed"]
    if lead < workload.target:
        misses.append(f"{name}: {lead:.2f}x the expert, under {workload.target}x")
    speeds = {
        label: f"{seconds['plain'] / seconds[label]:.1f}x"
        for label in ("autotuned", "expert", "record", "tfspeed")
    }
    cells = {
        "Pipeline": name,
        "Plain epoch": f"{seconds['plain']:.2f} s",
        **speeds,
        "Search": f"{search:.1f} s",
        "tfspeed / expert": f"{lead:.2f}x",
        "Target": f"{workload.target}x",
    }
    return Result(cells, tuple(misses), lead, search)


def overall(results: Sequence[Result]) -> Result:
    """Of those results that are races."""
    mean = statistics.geometric_mean(result.lead for result in results if result.lead is not None)
    search = statistics.median(result.search for result in results if result.lead is not None)
    cells = {
        "tfspeed / expert, geometric mean": f"{mean:.2f}x",
        "Median search": f"{search:.1f} s",
        "Targets": f"{MEAN_TARGET}x, {SEARCH_TARGET} s",
    }
    misses = []
    if mean < MEAN_TARGET:
        misses.append(f"the race: {mean:.2f}x the expert as a geometric mean, under {MEAN_TARGET}x")
    if search >= SEARCH_TARGET:
        misses.append(f"the race: a median search of {search:.1f} s, not under {SEARCH_TARGET} s")
    return Result(cells, tuple(misses))


def defend_record(name: str, workload: Workload, optimize: Callable[..., tf.data.Dataset]) -> Result:
    """Hand tfspeed the fastest version known, which it must not make slower."""
    record = workload.expert if workload.record is None else workload.record
    start = time.perf_counter()
    optimized = optimize(record, cache=workload.cache)
    search = time.perf_counter() - start
    misses, ratio = [], 1.0
    if optimized is not record:
        if not looks_alike(census(record), census(optimized)):
            misses.append(f"{name}: the optimized record yields other data")
        ratio = statistics.median(epoch_seconds(record) / epoch_seconds(optimized) for _ in range(ROUNDS))
    if ratio < RECORD_TARGET:
        misses.append(f"{name}: the record came back at {ratio:.2f}x, under {RECORD_TARGET}x")
    cells = {
        "Record": name,
        "Search": f"{search:.1f} s",
        "Comes back at": "the same object" if optimized is record else f"{ratio:.2f}x",
        "Target": f"{RECORD_TARGET}x",
    }
    return Result(cells, tuple(misses))

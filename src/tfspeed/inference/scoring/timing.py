"""Measure and compare the latency of calls, of LiteRT files and of TensorFlow alike."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tfspeed.experiment.budget import Budget
from tfspeed.experiment.engine import compare, rounds
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.timing import Stopwatch
from tfspeed.report.parts.compress import Latency

_ROUNDS = 10

Key = TypeVar("Key")
TimedCall = Callable[[], float]  # makes one call and returns its seconds, without those of feeding it


def latencies(calls: Sequence[TimedCall]) -> list[Latency]:
    """Time the calls in turns, so that a machine that drifts favours none."""
    taken = itertools.islice(rounds([functools.partial(_sample, call) for call in calls]), _ROUNDS)
    times = [np.concatenate(own) for own in zip(*taken, strict=True)]
    return [Latency(float(np.median(own)), float(np.quantile(own, 0.99)), len(own)) for own in times]


def fastest(calls: Mapping[Key, TimedCall]) -> Key:
    """Return the key of the fastest call, and the earliest of those that cannot be told apart."""

    def sampler(key: Key) -> Sampler:
        return lambda: statistics.median(_sample(calls[key]))

    best, *others = calls
    for other in others:
        if compare(sampler(best), sampler(other), Budget(math.inf)).verdict == "faster":
            best = other
    return best


def _sample(call: TimedCall) -> list[float]:
    times: list[float] = []
    Stopwatch(window=0.02, least=3, most=200, warm_up=1).repeat(lambda: times.append(call()))
    return times[1:]  # The first call brings the weights back into the processor's cache.

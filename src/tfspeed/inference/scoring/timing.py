"""Latency, for files and for TensorFlow's calls alike."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from tfspeed.experiment.engine import rounds
from tfspeed.experiment.policy import Sampler
from tfspeed.report.parts.compress import Latency

_ROUNDS = 10
_SAMPLE_SECONDS = 0.02
_FEWEST_CALLS, _MOST_CALLS = 3, 200

TimedCall = Callable[[], float]


def _calls(call: TimedCall) -> list[float]:
    """After one that brings the weights back into the processor's cache."""
    call()
    times = [call() for _ in range(_FEWEST_CALLS)]
    while len(times) < _MOST_CALLS and sum(times) < _SAMPLE_SECONDS:
        times.append(call())
    return times


def sampler(call: TimedCall) -> Sampler:
    return lambda: statistics.median(_calls(call))


def latencies(calls: Sequence[TimedCall]) -> list[Latency]:
    taken = itertools.islice(rounds([functools.partial(_calls, call) for call in calls]), _ROUNDS)
    times = [np.concatenate(own) for own in zip(*taken, strict=True)]
    return [Latency(float(np.median(own)), float(np.quantile(own, 0.99)), len(own)) for own in times]

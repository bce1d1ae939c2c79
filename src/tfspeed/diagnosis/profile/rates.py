"""Measure three rates in turns: of the input alone, of the model alone, and of both together."""

import contextlib
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import psutil
import tensorflow as tf

from tfspeed.adapters import frameworks
from tfspeed.adapters.input_copies import TimingCopy
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.machine.processes import descendants
from tfspeed.refusal import Refusal

# The first steps trace, compile and use up what was read ahead meanwhile.
SHARE_TO_SETTLE = 0.25
Marker = Callable[[int], contextlib.AbstractContextManager[Any]]
_ROUNDS, _FIRST_WINDOW, _WINDOW = 5, 0.05, 0.6


class _StepClock:
    """Holds the hooks of a callback, for any Keras."""

    model: Any

    def __init__(self, stopwatch: Stopwatch, marker: Marker | None) -> None:
        super().__init__()
        self._stopwatch, self._marker, self._open = stopwatch, marker, contextlib.ExitStack()
        self._steps = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._marker is not None:
            self._open.enter_context(self._marker(batch))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._open.close()
        self.model.stop_training = self._stopwatch.lap(batch + 1 - self._steps)
        self._steps = batch + 1


def seconds_per_fit_step(
    model: keras.Model, batches: tf.data.Dataset, window: float, least: int = 2, marker: Marker | None = None
) -> float:
    """Time a `preserved` model's step under `fit`, for `window` seconds and `least` steps after the first."""
    stopwatch, framework = Stopwatch(window, least, warm_up=1), frameworks.of(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your input ran out of data")
        framework.fit_until_stopped(model, batches, framework.callback_class(_StepClock)(stopwatch, marker))
    return stopwatch.seconds_per_step(SHARE_TO_SETTLE)


class StepTimer(Protocol):
    def __call__(
        self, batches: tf.data.Dataset, window: float, least: int, marker: Marker | None = None
    ) -> float:
        """Train on the batches for `window` seconds and `least` steps, and give the seconds of one step."""


@dataclass
class Rates:
    """The samples of each rate, in seconds for a batch."""

    input: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)  # of the input
    model: list[float] = field(default_factory=list)
    both: list[float] = field(default_factory=list)


def windows() -> list[float]:
    """Return the seconds of each round's samples. The first also traces, and counts only if it is alone."""
    return [policy.window(_FIRST_WINDOW), *filter(None, [policy.window(_WINDOW)] * _ROUNDS)]


def lower_quartile(samples: list[float]) -> float | None:
    """Return the lower quartile of the samples after the first. A machine that stalls only ever adds time."""
    counted = sorted(samples[1:] or samples)
    return counted[(len(counted) - 1) // 4] if counted else None


def measure(feed: TimingCopy, resident: tf.data.Dataset, step: StepTimer | None, budget: Budget) -> Rates:
    """Sample the rates in rounds. The first is always finished, and if data runs out, the rest count."""
    rates, longest = Rates(), 0.0
    try:
        for number, window in enumerate(windows()):
            if number and budget.left < longest:
                break
            least = 3 if number else 1
            if step is not None:
                rates.model.append(step(resident, window, least))
                with feed.reading() as batches:
                    rates.both.append(step(batches, window, least))
            with feed.reading() as batches:
                seconds, cpu_seconds = time_reading(batches, window, least)
            rates.input.append(seconds)
            rates.cpu.append(cpu_seconds)
            taken = filter(None, (rates.input, rates.model, rates.both))
            longest = sum(max(4 * samples[-1], _WINDOW) for samples in taken)
    except Refusal:
        if not rates.input:
            raise
    return rates


def time_reading(
    batches: tf.data.Dataset, window: float, least: int, pause: float = 0
) -> tuple[float, float]:
    """Return the seconds, and the CPU seconds, for each element. The reader waits for `pause` after each."""
    stopwatch, children = Stopwatch(window, least, warm_up=1), []
    spent: list[float] = []
    for _ in datasets.flat_iterator(batches):
        if pause:
            time.sleep(pause)
        if not spent:
            children = descendants(psutil.Process())  # A loader has started its workers by now.
            spent = [_cpu_time(children), time.perf_counter()]
        if stopwatch.lap():
            break
    seconds = stopwatch.seconds_per_step(SHARE_TO_SETTLE)
    # Work that ran ahead belongs to no element that was counted, so go by how many cores were busy.
    return seconds, seconds * (_cpu_time(children) - spent[0]) / (time.perf_counter() - spent[1])


def rewinding_first(step: StepTimer, rewind: Callable[[], None]) -> StepTimer:
    """Make each sample start from the same weights, which many steps on one batch would lead astray."""

    def rewound(batches: tf.data.Dataset, window: float, least: int, marker: Marker | None = None) -> float:
        rewind()
        return step(batches, window, least, marker)

    return rewound


def simulated_step(seconds: float) -> StepTimer:
    """Return the timer of an accelerator that takes this long for a step, and none of the host's CPU."""
    return lambda batches, window, least, marker=None: time_reading(batches, window, least, seconds)[0]


def _cpu_time(children: list[psutil.Process]) -> float:
    """Return the CPU time of this process and of these others."""
    total = time.process_time()
    for child in children:
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total

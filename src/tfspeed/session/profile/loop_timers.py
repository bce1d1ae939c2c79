"""Time the steps of a script's own training loop, whether that is in Python or inside a tf.function."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.diagnosis.profile.rates import SHARE_TO_SETTLE, Marker
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal

_MOST_STEPS = 2000


@dataclass(frozen=True)
class CompiledLoop:
    """Times the steps of a tf.function that reads its dataset itself, by calling it on other datasets."""

    # Given a dataset, a function that runs the script's function once on it.
    prepare: Callable[[tf.data.Dataset], Callable[[], object]]
    reads_to_the_end: bool

    def step(
        self, batches: tf.data.Dataset, window: float, least: int, marker: Marker | None = None
    ) -> float:
        """Return the seconds of a step. Python sees no single step, so the dataset notes when it is read."""
        count = tf.Variable(0, dtype=tf.int64, trainable=False)
        times = tf.Variable(tf.zeros(_MOST_STEPS, tf.float64), trainable=False)

        def goes_on(*_: Any) -> tf.Tensor:
            place = tf.minimum(count.assign_add(1) - 1, _MOST_STEPS - 1)
            noted = times.scatter_nd_update([[place]], [tf.timestamp()])
            return (place <= least) | ((place < _MOST_STEPS - 1) & (noted[place] - noted[1] < window))

        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        # tf.data would have added this prefetch, but after the notes.
        ahead = batches.prefetch(2)
        if self.reads_to_the_end:
            ahead = ahead.take_while(goes_on)
        else:
            ahead = ahead.filter(lambda *_: tf.cast(goes_on(), tf.int32) >= 0)
        run = self.prepare(ahead.with_options(options))
        noted: list[float] = []
        while len(noted) < least + 2 or (noted[-1] - noted[1] < window and len(noted) < _MOST_STEPS):
            with (
                marker(len(noted)) if marker else contextlib.nullcontext(),
                contextlib.suppress(tf.errors.OutOfRangeError),
            ):
                run()
            if len(noted) == len(noted := times.numpy()[: int(count)].tolist()) or self.reads_to_the_end:
                break
        if not noted:
            raise Refusal("no-data", "the compiled step did not read its input")
        # The first step also starts the function.
        stopwatch = Stopwatch(warm_up=1, clock=iter(noted).__next__)
        for _ in noted[1:]:
            stopwatch.lap()
        return stopwatch.seconds_per_step(SHARE_TO_SETTLE)


@dataclass
class _Request:
    batches: Any  # None where the loop makes its own
    window: float
    least: int
    marker: Marker | None
    steps: int = 0
    elements: Iterator[Any] | None = None
    stopwatch: Stopwatch = field(init=False)
    marked: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class LoopDriver:
    """Makes a loop in Python take the steps that a measurement asks for.

    The measurement runs in a thread and waits while the loop runs; the loop waits while the measurement does
    anything else. So only one of them is ever at work.
    """

    def __init__(self) -> None:
        self.is_released = False  # whether the loop has learned that the measurement is over
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[float | Refusal] = queue.SimpleQueue()
        self._current: _Request | None = None
        self._ended = False
        self._last_turn = self._left_out = 0.0

    def step(self, batches: Any, window: float, least: int, marker: Marker | None = None) -> float:
        """Have the loop train on these batches, and return the seconds of a step."""
        if not self._ended:
            self._requests.put(_Request(batches, window, least, marker))
            if not isinstance(answer := self._answers.get(), Refusal):
                return answer
            raise answer
        raise _too_short()

    def turn(self, interrupted: bool = False) -> Any:
        """Give the loop its next element. It is `interrupted` if it did more than a step meanwhile."""
        if (request := self._current) is not None:
            request.marked.close()
            if interrupted:
                self._left_out += time.perf_counter() - self._last_turn
            elif self._is_answered(request):
                request = None
        while True:
            request = self._current = request or self._next_request()
            if request is None:
                self.is_released = True
                return None
            if request.marker is not None:
                request.marked.enter_context(request.marker(request.steps))
            self._last_turn = time.perf_counter()
            try:
                return None if request.elements is None else next(request.elements)
            except StopIteration:
                request.marked.close()
                self._answer(request, Refusal("no-data", "the input ran out"))
                request = None

    def release(self) -> None:
        """Note that the measurement asks for no more steps."""
        self._requests.put(None)

    def end(self) -> None:
        """Note that the script has ended, and takes no more steps."""
        self._ended = True
        self._answers.put(_too_short())

    def _is_answered(self, request: _Request) -> bool:
        request.steps += 1
        if request.stopwatch.lap():
            self._answer(request, request.stopwatch.seconds_per_step(SHARE_TO_SETTLE))
            return True
        return False

    def _answer(self, request: _Request, answer: float | Refusal) -> None:
        request.elements = self._current = None  # An iterator that lived on would go on reading ahead.
        self._answers.put(answer)

    def _next_request(self) -> _Request | None:
        if (request := self._requests.get()) is None:
            return None
        request.elements = None if request.batches is None else datasets.iterator(request.batches)
        request.stopwatch = Stopwatch(
            request.window, request.least, warm_up=1, clock=lambda: time.perf_counter() - self._left_out
        )
        return request


def _too_short() -> Refusal:
    return Refusal("too-short", "the script ended before enough of its steps could be timed")

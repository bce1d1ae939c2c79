"""Time the steps of a tf.function that reads its dataset itself, by calling it on other datasets."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfspeed.adapters.step_timing import SHARE_TO_SETTLE, Marker
from tfspeed.experiment.timing import Stopwatch
from tfspeed.refusal import Refusal

_MOST_STEPS = 2000


@dataclass(frozen=True)
class CompiledLoop:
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

"""Time the script's first `fit` on this job's replicas, for `--scaling`."""

import json
import statistics
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import keras

from tfspeed.adapters.calls import ModelCall
from tfspeed.cluster.launcher.scaling import TIMING_FILE
from tfspeed.cluster.replicas.callbacks import ReplicaCallback
from tfspeed.cluster.transport.team import Team
from tfspeed.experiment.timing import Stopwatch
from tfspeed.report.parts.launch import ScalingPoint

_WARM_UP_STEPS, _LEAST_STEPS, _SECONDS = 3, 8, 4.0


def for_timing(
    call: ModelCall, replica_callback: ReplicaCallback, team: Team, folder: Path
) -> tuple[ModelCall, list[Any]]:
    """Return an endless call without validation, and its only callbacks, so that nothing is saved."""
    endless = call.with_arguments(epochs=1 << 30, initial_epoch=0, validation_freq=[], verbose=0)
    return endless, [_Timer(replica_callback, team, folder)]


class _Timer(keras.callbacks.Callback):
    def __init__(self, replica_callback: ReplicaCallback, team: Team, folder: Path) -> None:
        super().__init__()
        self._replica_callback, self._team, self._folder = replica_callback, team, folder
        self._start: tuple[float, Any] | None = None
        self._steps_before = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        counts, now = self._replica_callback.steps("train").counts, time.perf_counter()
        if self._start is None:
            self._start = (now, replace(counts)) if counts.steps >= _WARM_UP_STEPS else None
        elif now - self._start[0] > _SECONDS and counts.steps - self._start[1].steps >= _LEAST_STEPS:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        steps = self._replica_callback.steps("train").counts.steps
        self.model.stop_training |= steps == self._steps_before  # A generator has run dry.
        self._steps_before = steps

    def on_train_end(self, logs: Any = None) -> None:
        steps = self._replica_callback.steps("train")
        if self._start is not None and (count := steps.counts.steps - self._start[1].steps):
            (start, before), after = self._start, steps.counts
            seconds, in_steps = time.perf_counter() - start, after.step_seconds - before.step_seconds
            alone = self._seconds_alone(steps) * count if steps.last_parts else in_steps
            point = ScalingPoint(
                replicas=steps.replicas.count,
                examples_per_second=(after.examples - before.examples) / seconds,
                input_share=(after.input_seconds - before.input_seconds) / seconds,
                communication_share=max(in_steps - alone, 0) / seconds,
            )
            if self._team.is_chief:
                (self._folder / TIMING_FILE).write_text(json.dumps(asdict(point)))
        self._team.agree("the end of the timing", True)
        raise SystemExit(0)

    def _seconds_alone(self, steps: Any) -> float:
        """Time a step on this replica's rows with no all-reduce, while the other workers do the same."""

        def step() -> None:
            outputs = steps.as_run(steps.traced.whole)(steps.last_parts[0]).outputs
            keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)

        return statistics.median(Stopwatch(least=_LEAST_STEPS).repeat(step))

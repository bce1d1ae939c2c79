"""Run something under TensorFlow's profiler."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

from tfspeed.refusal import Refusal


def step_marker(number: int) -> contextlib.AbstractContextManager[object]:
    """Mark a step in the trace. Keras 3 marks none, and XProf then shows no steps."""
    return tf.profiler.experimental.Trace("train", step_num=number, _r=1)


def record(work: Callable[[], object], folder: Path, every_op: bool = False) -> None:
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3 if every_op else 2)
    try:
        tf.profiler.experimental.start(str(folder), options)
    except tf.errors.OpError as error:
        raise Refusal("profiler-busy", f"TensorFlow's profiler could not start: {error.message}") from None
    try:
        work()
    finally:
        tf.profiler.experimental.stop()


@contextlib.contextmanager
def recorded(work: Callable[[], object], every_op: bool = False) -> Iterator[Path]:
    """Trace the work, and yield a file with the trace that lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="tfspeed-trace-") as name:
        record(work, Path(name), every_op)
        yield next(Path(name).rglob("*.xplane.pb"))

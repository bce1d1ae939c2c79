"""Find the fastest way to call the model in TensorFlow itself.

It is found in a process of its own, since TensorFlow's threads are fixed once it has started.
"""

import functools
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import keras
import numpy as np
import tensorflow as tf

from tfspeed.experiment.timing import seconds_of
from tfspeed.failures import first_line
from tfspeed.inference.scoring import timing
from tfspeed.inference.source_model import SourceModel, as_source, outputs_agree
from tfspeed.inference.surgery import network
from tfspeed.inference.surgery.folding import folded
from tfspeed.refusal import Refusal
from tfspeed.report.parts.compress import ServingCall

Call = Callable[[], list[np.ndarray]]


def time_serving(
    source: SourceModel, batch: Sequence[np.ndarray], threads: int, scratch: Path
) -> tuple[ServingCall, ...]:
    """Run `compare_calls` in a new process that has this many threads."""
    job, answer, path = scratch / "job", scratch / "answer", scratch / "served"
    try:
        with warnings.catch_warnings(action="ignore"):
            if source.is_keras:
                source.runnable.save(path := path.with_suffix(".keras"))
            else:
                tf.saved_model.save(source.model, str(path), dict(source.model.signatures))
        known = network.custom_objects(source.runnable) if source.is_keras else None
        job.write_bytes(cloudpickle.dumps((path, known, source.structure, batch)))
    except (TypeError, ValueError, NotImplementedError, pickle.PicklingError) as error:
        raise Refusal("not-saved", f"the model cannot go to another process: {first_line(error)}") from error
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, job, answer, str(threads)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if not answer.exists():
        raise Refusal("not-run", f"its process failed: {done.stderr.strip().rpartition(chr(10))[2][:200]}")
    return pickle.loads(answer.read_bytes())


def compare_calls(
    source: SourceModel, batch: Sequence[np.ndarray], time_call: Callable[[Call], float] = seconds_of
) -> tuple[ServingCall, ...]:
    """Time `predict`, `tf.function` and XLA, each from NumPy arrays to NumPy arrays."""
    calls: dict[str, Call] = {}
    versions = {"": source}
    if source.is_keras:
        x = keras.tree.pack_sequence_as(source.structure, list(batch))
        calls["predict"] = lambda: keras.tree.flatten(source.model.predict(x, len(batch[0]), verbose=0))
        if simpler := _with_folding(source):
            versions[", BatchNorm folded"] = simpler
    for suffix, version in versions.items():
        calls[f"tf.function{suffix}"] = _traced(version, batch, jit_compile=False)
        calls[f"XLA{suffix}"] = _traced(version, batch, jit_compile=True)

    expected, problems = next(iter(calls.values()))(), {}
    for name, call in calls.items():
        try:
            if not outputs_agree(expected, call()):
                problems[name] = "it gives other results"
        except tf.errors.OpError as error:
            problems[name] = first_line(error)
    timed = {name: functools.partial(time_call, call) for name, call in calls.items() if name not in problems}
    best = timing.fastest(timed)
    latency = dict(zip(timed, timing.latencies(list(timed.values())), strict=True))
    return tuple(ServingCall(name, latency.get(name), name == best, problems.get(name, "")) for name in calls)


def _with_folding(source: SourceModel) -> SourceModel | None:
    try:
        before = network.read(source.model)
    except network.NotAGraph:
        return None
    after = folded(before)
    is_simpler = len(after.calls) < len(before.calls)
    return as_source("", network.build(after), source.structure) if is_simpler else None


def _traced(source: SourceModel, batch: Sequence[np.ndarray], jit_compile: bool) -> Call:
    function = tf.function(lambda *inputs: source.call(inputs), jit_compile=jit_compile)
    return lambda: [output.numpy() for output in function(*batch)]


def _main(job: str, answer: str, threads: str) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(int(threads))
    tf.config.threading.set_inter_op_parallelism_threads(1)
    path, known, structure, batch = pickle.loads(Path(job).read_bytes())
    model: Any
    if known is None:
        model = tf.saved_model.load(str(path))
    else:
        # The file was written a moment ago, from a model whose code was running already.
        model = keras.saving.load_model(path, known, compile=False, safe_mode=False)
    Path(answer).write_bytes(pickle.dumps(compare_calls(as_source("", model, structure), batch)))


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""Move a `fit`'s pipeline to the tf.data service, if it gives the same examples there and measures faster."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.adapters.calls import ModelCall, epochs_of, is_dataset
from tfspeed.adapters.inputs import has_steady_shapes
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.search import release, search
from tfspeed.autotune.timing import seconds_per_element
from tfspeed.cluster.job import LaunchJob
from tfspeed.cluster.transport.addresses import LOOPBACK, join_address, split_address
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.facts import batch_size, holds_datasets
from tfspeed.compiler.backend.lower import lower
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Kind
from tfspeed.compiler.ir.effects import Effect, combined, function_effect
from tfspeed.compiler.ir.stages import (
    UNKNOWN_LENGTH,
    Batch,
    Filter,
    Map,
    Shuffle,
    Stage,
    caches_in,
    label,
    walk,
)
from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget, run_within
from tfspeed.experiment.decisions import declined, of_trial
from tfspeed.experiment.policy import Sampler
from tfspeed.failures import first_line
from tfspeed.internals.data import datasets
from tfspeed.internals.distribute import loopback, startup
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision

_NAME = "data-service"
_WINDOW_SECONDS, _CONNECT_SECONDS = 0.4, 5.0
# The service deals a source's elements out to its workers. These stages do not mind which of them they get.
_DIVISIBLE = (Kind.FLAT_MAP, Kind.INTERLEAVE, Kind.PARALLEL_INTERLEAVE, Kind.REPEAT)
_FOR_ANY_BATCHES = (Kind.OPTIONS, Kind.PREFETCH, Kind.UNBATCH)
_SPLIT_SOURCES = (Kind.SLICES, Kind.RANGE, Kind.LIST)
_INPUT_WORKER = """
import sys, tensorflow as tf
from tfspeed.internals.distribute import loopback
service = tf.data.experimental.service
with loopback.confined():
    server = service.WorkerServer(service.WorkerConfig(sys.argv[1], worker_address="127.0.0.1:%port%"))
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def on_service_if_faster(call: ModelCall, job: LaunchJob) -> Iterator[tuple[ModelCall, Decision]]:
    with contextlib.ExitStack() as running:
        try:
            here, there = _versions(call, job)
            address = job.dispatcher or running.enter_context(_local_service(job.input_workers))
            _require_listening(address)
        except Refusal as refusal:
            served, decision = None, declined(_NAME, refusal)
        else:
            served, decision = _measured(here, there, address, Budget(job.budget))
        if served is None:
            running.close()
        yield (call if served is None else call.with_arguments(x=served)), decision


def _versions(call: ModelCall, job: LaunchJob) -> tuple[Stage, Stage]:
    """Return the fastest form of the pipeline for this process, and the fastest that the service can run."""
    if not is_dataset(given := call.arguments.get("x")):
        raise Refusal("not-a-dataset", "the service runs tf.data pipelines only")
    if "reorder" not in job.allow:
        raise Refusal("needs-reorder", "the service changes the order of the examples; give --allow reorder")
    written = datasets.unwrapped(given) if isinstance(given, datasets.Optimized) else given
    require_divisible(root := lift(written).root)
    epochs, steps = epochs_of(call.arguments), call.arguments.get("steps_per_epoch")
    access = AccessPattern("fit", True, epochs, steps and steps * epochs, steps is not None)
    settings = job.settings.following(job.plan)
    release(outcome := search(written, settings, access, job.quiet))  # It recalls the search just made.
    here = there = outcome.after or root
    if caches_in(here):
        there = search(written, replace(settings, cache=False), access, job.quiet).after or root
    try:
        require_divisible(there)
    except Refusal:
        there = root
    return here, there


def require_divisible(root: Stage) -> None:
    for stage in walk(root):
        effect = combined(map(function_effect, stage.functions.values()))
        if effect & (Effect.SEEDED | Effect.SEED_STATE) and not effect & Effect.UNLISTED:
            raise Refusal("seeded", "its workers would all repeat the same seeded draws, in every epoch")
        if effect & ~Effect.RANDOM:
            raise Refusal("not-portable", f"{label(stage)} calls Python or uses state of this process")
        if not _is_divisible(stage) or _depends_on_batch_boundaries(stage):
            raise Refusal("not-divisible", f"{label(stage)} would give other examples on several workers")
    if batch_size(root) is None or not has_steady_shapes(root.spec):
        raise Refusal("varying-shapes", "each worker's short last batch could not be joined to the others")


def _is_divisible(stage: Stage) -> bool:
    if stage.kind in _SPLIT_SOURCES:
        return not holds_datasets(stage)
    if isinstance(stage, Batch):
        return not stage.drops_remainder
    return stage.kind in _DIVISIBLE or isinstance(stage, Filter) or _takes_any_batches(stage)


def _takes_any_batches(stage: Stage) -> bool:
    return isinstance(stage, Map | Shuffle) or stage.kind in _FOR_ANY_BATCHES or _declares_length(stage)


def _declares_length(stage: Stage) -> bool:
    """Return whether this is `assert_cardinality`, or the zip of one input that `load` puts after that."""
    return stage.kind is Kind.ASSERT_CARDINALITY or (stage.kind is Kind.ZIP and len(stage.inputs) == 1)


def _depends_on_batch_boundaries(stage: Stage) -> bool:
    # Each worker makes batches of examples that were not neighbours, and has a short last one.
    if not stage.inputs or batch_size(stage.inputs[0]) is None:
        return False
    if stage.kind is Kind.REPEAT:
        return stage.number("count") != -1  # The short batches of its epochs would be joined into fewer.
    return not _takes_any_batches(stage)


def served_by(address: str, root: Stage) -> tf.data.Dataset:
    dataset = startup.read_from_service(lower(_portable(root), {}), address).rebatch(batch_size(root))
    if root.length != UNKNOWN_LENGTH:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(root.length))
    return dataset.prefetch(2)


def _portable(stage: Stage) -> Stage:
    """Return the pipeline without its length and its shuffle seeds, for the service's workers."""
    # A worker builds the pipeline anew for each epoch, so a seeded shuffle would repeat its order.
    if _declares_length(stage) and stage.spec == stage.inputs[0].spec:
        return _portable(stage.inputs[0])
    stage = replace(stage, inputs=tuple(map(_portable, stage.inputs)), length=UNKNOWN_LENGTH)
    if isinstance(stage, Shuffle):
        return replace(stage, owner=None).with_arguments(seed=0, seed2=0, reshuffle_each_iteration=True)
    return stage


@dataclass
class _ServiceTrial:
    there: Stage
    address: str
    budget: Budget

    def apply(self, move: str, version: tf.data.Dataset) -> tf.data.Dataset:
        with _rejecting_errors():
            return served_by(self.address, self.there)

    def check(self, candidate: tf.data.Dataset) -> None:
        with _rejecting_errors():
            if next(datasets.iterator(candidate), None) is None:
                raise Refusal("no-data", "the service gave no elements")

    def samplers(self, baseline: tf.data.Dataset, candidate: tf.data.Dataset) -> tuple[Sampler, Sampler]:
        self._seconds_each(baseline)
        return lambda: self._seconds_each(baseline), lambda: self._seconds_each(candidate)

    def _seconds_each(self, dataset: tf.data.Dataset) -> float:
        length = self.there.length if self.there.length > 0 else None
        return seconds_per_element(lambda: datasets.iterator(dataset), _WINDOW_SECONDS, length, self.budget)


@contextlib.contextmanager
def _rejecting_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise Refusal("failed", first_line(error)) from None


def _measured(
    here: Stage, there: Stage, address: str, budget: Budget
) -> tuple[tf.data.Dataset | None, Decision]:
    trials: list[engine.Trial[tf.data.Dataset]] = []
    prober = Prober(budget)

    def work() -> None:
        subject = _ServiceTrial(there, address, budget)
        trials.extend(engine.improve(subject, prober.for_timing(here), [engine.Move(_NAME)], budget))

    # A dispatcher with no workers never answers.
    run_within(budget, work, lambda: None)
    prober.release()
    trial = trials[0] if trials else engine.Trial(_NAME, None, "out-of-time")
    decision = of_trial(trial, f"the service at {address} reads it faster")
    return trial.candidate if trial.kept else None, decision


def _require_listening(address: str) -> None:
    # TensorFlow would try again for an hour.
    try:
        socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
    except OSError as error:
        reason = f"no dispatcher answers at {address}: {error.strerror or error}"
        raise Refusal("unreachable", reason) from None


@contextlib.contextmanager
def _local_service(count: int) -> Iterator[str]:
    """Run a dispatcher and its workers, and yield its address. They stop first, or the exit would hang."""
    with loopback.confined():
        dispatcher = tf.data.experimental.service.DispatchServer()
    address = join_address(LOOPBACK, split_address(dispatcher.target)[1])
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    with contextlib.ExitStack() as running:
        running.callback(dispatcher.stop)
        workers = []
        for _ in range(count):
            command = [sys.executable, "-P", "-c", _INPUT_WORKER, address]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            workers.append(running.enter_context(worker))
            running.callback(worker.kill)
        if not all(worker.stdout and worker.stdout.readline() for worker in workers):
            raise Refusal("failed", "an input worker did not start")
        yield address

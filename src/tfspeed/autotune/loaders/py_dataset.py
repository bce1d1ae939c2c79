"""Find out whether Keras's workers read a PyDataset faster.

Keras's `use_multiprocessing` forks a process in which TensorFlow runs, and every fork then repeats the same
NumPy draws. So Keras is only ever asked for threads, and for processes those threads call workers of ours.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from tfspeed.autotune import search_policy
from tfspeed.autotune.loaders.permission import PERMISSION, declined, holds_the_gil
from tfspeed.autotune.plans import applying, entries
from tfspeed.autotune.python_code import place_of_callable
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.experiment import decisions, engine
from tfspeed.experiment.budget import Budget, OutOfTime, run_within
from tfspeed.experiment.engine import Move, Trial
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.search import Search
from tfspeed.experiment.timing import Stopwatch, seconds_of
from tfspeed.internals.keras import image_flows, py_datasets
from tfspeed.place import file_and_line
from tfspeed.plan.pipelines import PlannedPipeline, entry_for
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision, PipelineRecord
from tfspeed.runtime import memory
from tfspeed.runtime.loaders.examination import Examination, Gate, require_independent
from tfspeed.runtime.loaders.reach import reach_of
from tfspeed.runtime.loaders.workers import WithWorkers, Workers, worker_count
from tfspeed.settings import Settings

AS_WRITTEN, THREADS, PROCESSES = "", "parallel-map", "python-workers"
_WORDS = {THREADS: "threads", PROCESSES: "processes"}
_SHARE_OF_TRAINING = 0.1
_MOST_QUEUED, _SAMPLE_SECONDS = 10, 0.15


@dataclass(frozen=True)
class _FewBatches:
    num_batches: int


def with_workers(
    dataset: Any, settings: Settings, access: AccessPattern, steps: int | None
) -> tuple[Any, PipelineRecord | None]:
    """Return the dataset with workers if they are faster, and its record. `steps` are those of one epoch."""
    name = type(dataset).__name__
    record, place = PipelineRecord(access.use, name, name), place_of_callable(type(dataset).__getitem__)
    if (images := image_flows.image_module("keras")) is not None and images.is_flow(dataset):
        return dataset, None  # Workers would reorder its draws. It is sped up in another way, and reported.
    try:
        if not py_datasets.has_default_settings(dataset):
            reason = "the script sets its `workers`, `use_multiprocessing` or `max_queue_size` itself"
            raise Refusal("own-settings", reason)
        if PERMISSION not in settings.allow:
            if (entry := entry_for(_identify(dataset, access.use), settings.planned)) and entry.passes:
                applying.tell(settings, f"{name} gets no workers without --allow {PERMISSION}")
            return dataset, replace(record, decisions=(holds_the_gil(f"{name}.__getitem__", place),))
        _require_same_order(dataset, access, steps)
    except Refusal as refusal:
        return dataset, replace(record, decisions=(declined(refusal, place),))
    seconds = max(settings.budget, applying.SECONDS_TO_APPLY if settings.planned else 0)
    search = _WorkerSearch(dataset, settings, access, Budget(seconds))
    try:
        run_within(search.budget, search.run, lambda: None)
    except BaseException:
        search.driver.update(choice=AS_WRITTEN)
        raise
    finally:
        fast, record = search.finish(record)
    file, line = file_and_line(place)
    located = tuple(replace(decision, file=file, line=line) for decision in record.decisions)
    return fast, replace(record, decisions=located, search_seconds=search.budget.spent)


def _identify(dataset: Any, use: str) -> PlannedPipeline:
    return entries.named(use, type(dataset).__name__, "", type(dataset).__name__)


def _require_same_order(dataset: Any, access: AccessPattern, steps: int | None) -> None:
    if dataset.num_batches is None or steps not in (None, dataset.num_batches) or access.distributed:
        reason = (
            "an epoch does not read it to its end, and Keras's workers would hand the batches that they had "
            "read ahead to the next one; give it a length, and leave out `steps_per_epoch`"
        )
        raise Refusal("read-ahead", reason)
    if type(dataset).on_epoch_begin is not keras.utils.PyDataset.on_epoch_begin:
        reason = "Keras's workers may read it before its `on_epoch_begin` has run; use `on_epoch_end`"
        raise Refusal("read-ahead", reason)


@dataclass
class _WorkerSearch:
    """Searches among the versions AS_WRITTEN, THREADS and PROCESSES, and is the engine's subject."""

    dataset: Any
    settings: Settings
    access: AccessPattern
    budget: Budget
    _gate: Gate = field(default_factory=Gate)
    _examination: Examination | None = None
    _workers: Workers | None = None
    _seconds: float = 0.0  # for one batch, roughly
    _batch_bytes: int = 1
    _followed: PlannedPipeline | None = None  # the plan's entry, once it has been applied

    def __post_init__(self) -> None:
        self.driver = Search(AS_WRITTEN, self.budget)

    @property
    def _elements(self) -> float:
        return max(self.dataset.num_batches * (self.access.epochs or 1), 1)

    @property
    def _queued(self) -> int:
        room = memory.unclaimed(self.settings.memory) // self._batch_bytes
        return min(room - worker_count(), _MOST_QUEUED)

    def run(self) -> None:
        driver = self.driver
        try:
            self._examine()
        except Refusal as refusal:
            driver.add(declined(refusal, None))
        else:
            if self.settings.planned and self._follow_plan():
                return
            self.budget.limit(self.settings.budget)
            if (found := driver.recall(self._fingerprint(), check=self.check)) is not None:
                driver.resume(found)
                return
            driver.update(seconds_before=self._seconds, seconds_after=self._seconds)
            at_stake = self._elements * self._seconds if self.budget.policy.weighs_cost else math.inf
            if at_stake < search_policy.LEAST_SECONDS:
                driver.add(decisions.short_job(at_stake))
                return
            self.budget.aim_for(self.budget.spent + _SHARE_OF_TRAINING * at_stake)
            moves = [Move(name) for name in (THREADS, PROCESSES) if name not in self.settings.skip]
            driver.follow(engine.improve(self, AS_WRITTEN, moves, self.budget), str, _described)
        driver.reach_the_end()

    def _follow_plan(self) -> bool:
        """Take the workers that the plan names. Return false if it has no entry that serves."""
        try:
            loader = _identify(self.dataset, self.access.use)
            entry = applying.entry_to_follow(loader, self.settings, lambda: self._elements)
            wanted = [name for name in entry.passes if name in _WORDS and name not in self.settings.skip]
            self.check(version := wanted[-1] if wanted else AS_WRITTEN)
        except Refusal as refusal:
            applying.tell(self.settings, refusal.reason)
            return False
        kept = (Decision(name, "kept", "planned", _summary(name)) for name in wanted[-1:])
        self.driver.update(choice=version, decisions=tuple(kept), complete=True)
        self._followed = entry
        return True

    def _examine(self) -> None:
        self._examination = examination = Examination(reach_of(self.dataset))
        self._gate.protect(examination.reach.all_streams)
        read = self._gate.through(self.dataset.__getitem__)
        try:
            for index in sorted({0, self.dataset.num_batches // 2}):
                self.budget.check()
                self._gate.through(examination.call_twice)(lambda i: [self.dataset[i]], (index,))
            self._seconds = seconds_of(lambda: read(0))
        except (Refusal, OutOfTime):
            raise
        except Exception as error:
            raise Refusal("cannot-sample", f"asked for a batch as a check, it raised {error!r}") from error
        require_independent([examination], whole_pipeline=True)
        self._batch_bytes = max(sum(part.nbytes for part in examination.samples[0].parts), 1)
        self._workers = Workers(
            self.dataset.__getitem__, examination.samples, examination.draws, self.settings.memory
        )
        if self._queued < 1:
            raise Refusal("memory", "the batches that workers make ahead would not fit the memory budget")

    def _fingerprint(self) -> str:
        # It only says what to try: the loader is examined again in every run.
        assert self._examination is not None
        kind = type(self.dataset)
        code = getattr(inspect.unwrap(kind.__getitem__), "__code__", None)
        shapes = [(part.shape, part.dtype.str) for part in self._examination.samples[0].parts]
        loader = (kind.__qualname__, code and code.co_code, sorted(self._examination.reach.names))
        effort = (round(math.log2(self._elements)), self.settings.budget, sorted(self.settings.skip))
        return repr((loader, shapes, self.dataset.num_batches, effort, keras.__version__))

    def apply(self, move: str, version: str) -> str:
        return move

    def check(self, candidate: str) -> None:
        if candidate == PROCESSES and self._workers is not None:
            self._workers.start(self.budget)

    def samplers(self, baseline: str, candidate: str) -> tuple[Sampler, Sampler]:
        return lambda: self._sample(baseline), lambda: self._sample(candidate)

    def _sample(self, version: str) -> float:
        """Return the seconds for a batch, with its share of what is paid once an epoch and once in all."""
        length, count = self.dataset.num_batches, 1 if version == AS_WRITTEN else worker_count()
        batches = min(count * math.ceil(_SAMPLE_SECONDS / self._seconds), length)
        read = self._gate.through(self._reading(version))
        stopwatch = Stopwatch(math.inf)
        epoch = py_datasets.one_epoch(WithWorkers(_FewBatches(batches), read, count, self._queued))
        for _ in stopwatch.over(epoch):
            self.budget.check()
        stopwatch.lap()
        (*laps, each_epoch), once = stopwatch.laps, 0.0
        if version == PROCESSES and self._workers is not None:
            each_epoch, once = each_epoch + self._workers.refresh_seconds, self._workers.startup_seconds
        return sum(laps) / batches + each_epoch / length + once / self._elements

    def _reading(self, version: str) -> Callable[[int], Any]:
        return self._workers if version == PROCESSES and self._workers else self.dataset.__getitem__

    def finish(self, record: PipelineRecord) -> tuple[Any, PipelineRecord]:
        """Return the dataset to read, and `record` with the result filled in."""
        result = self.driver.finish()
        version = result.choice
        added = "" if version == AS_WRITTEN else f" | {_WORDS[version]}({worker_count()})"
        loader = replace(_identify(self.dataset, self.access.use), passes=(version,) if version else ())
        entry = self._followed or entries.with_result(loader, result, self.settings.allow, self._elements)
        record = replace(
            record,
            planned=self._followed is not None,
            plan_entries=() if entry is None else (entry,),
            after=record.before + added,
            decisions=result.decisions,
            remembered=self.driver.is_remembered,
            seconds_before=result.seconds_before,
            seconds_after=result.seconds_after,
            elements=None if result.seconds_before is None else self._elements,
        )
        self._gate.close()
        try:
            if self._examination is not None:
                self._examination.require_unchanged()
        except Refusal as refusal:
            version = AS_WRITTEN
            record = PipelineRecord(record.use, record.before, record.before, (declined(refusal, None),))
        if version != PROCESSES and self._workers is not None:
            self._workers.stop()
        if version == AS_WRITTEN:
            return self.dataset, record
        queued = max(self._queued, 1)
        fast = WithWorkers(self.dataset, self._reading(version), worker_count(), queued)
        memory.claim(fast, (queued + worker_count()) * self._batch_bytes)
        return fast, record


def _described(trials: Sequence[Trial[str]]) -> list[Decision]:
    return [decisions.of_trial(trial, _summary(trial.move)) for trial in trials]


def _summary(version: str) -> str:
    return f"batches are made by {worker_count()} {_WORDS[version]}, in order"

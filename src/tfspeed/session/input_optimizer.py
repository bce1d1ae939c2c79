"""Give each of a script's readers a compiled dataset, as soon as its reading has paid for the search."""

import collections
import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tfspeed.adapters import frameworks
from tfspeed.adapters.calls import ModelCall, Proceed, epochs_of, has_batch_hooks, is_dataset
from tfspeed.compiler.analysis.access_pattern import ASSUMED_EPOCHS, AccessPattern
from tfspeed.experiment import job_clock
from tfspeed.internals import callers
from tfspeed.internals.data import forks
from tfspeed.internals.data.side_tables import SideTable
from tfspeed.internals.epoch_loops import epochs_around
from tfspeed.internals.frames import is_a_strategy, is_building_a_model, is_grouping_batches
from tfspeed.internals.frameworks import keras_2
from tfspeed.report.entries import PipelineRecord
from tfspeed.report.record import Report
from tfspeed.session.input_time import InputTime
from tfspeed.session.inputs.background import BackgroundSearches
from tfspeed.session.inputs.tally import Tallies
from tfspeed.session.inputs.up_front import UpFrontSearches
from tfspeed.session.participant import DatasetRead, Library, Participant, Patch
from tfspeed.settings import Settings

if TYPE_CHECKING:
    from tfspeed.session.inputs.live_pipeline import SharedWork
    from tfspeed.session.inputs.reading import IteratorStarter


@dataclass
class _CallUnderWay:
    """Holds what a call of Keras's has promised to read, and the pipelines that it has begun to read."""

    reads: list[DatasetRead] = field(default_factory=list)
    starters: list["IteratorStarter"] = field(default_factory=list)
    groups_batches: bool = False  # for several steps at once, as Keras on JAX does
    # Of the equal datasets that Keras makes for each epoch, the first, whose search serves them all.
    remade: dict[object, Any] = field(default_factory=dict)


class InputOptimizer(Participant):
    """Swaps a dataset for its compiled version, and a PyDataset for one with workers, as it is read."""

    ACTIVITY = "optimizing a pipeline"
    CONSEQUENCE = "From here on, the script reads its datasets as written."

    def __init__(self, settings: Settings, quiet: bool, lists_stages: bool = False, up_front: bool = False):
        """With `up_front`, each call of Keras's waits for its search, and carries the pipeline's IR."""
        self.settings, self._quiet, self._is_up_front = settings, quiet, up_front
        self.input_time = InputTime()
        self._tallies, self._background = Tallies(lists_stages), BackgroundSearches()
        self._up_front = UpFrontSearches(settings, quiet, self._tallies)
        self._starters: SideTable[dict[object, IteratorStarter]] = SideTable()
        self._works: dict[object, SharedWork] = {}
        self._calls: collections.deque[_CallUnderWay] = collections.deque()  # the latest first

    @property
    def records(self) -> tuple[PipelineRecord, ...]:
        return self._tallies.records()

    def on_start(self) -> None:
        self._tallies.clear()

    def patches(self, library: Library) -> Iterable[Patch]:
        return keras_2.StepCounter(job_clock.seconds_waited).patches() if library == "tf_keras" else ()

    def close(self) -> None:
        """End the searches, and give up the fast forms with their caches."""
        self._background.close()
        self._starters = SideTable()
        self._up_front = UpFrontSearches(self.settings, self._quiet, self._tallies)
        if "tfspeed.autotune.search" in sys.modules:  # Otherwise TensorFlow may not have been imported.
            from tfspeed.autotune import cache_survey
            from tfspeed.runtime.cache import shared

            shared.forget()
            cache_survey.forget()

    def contribute(self, report: Report) -> Report:
        self._background.raise_failure()
        vars(self.input_time).update(vars(self._tallies.input_time()))
        return replace(report, pipelines=self.records)

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if forks.is_child():
            return proceed(call)
        is_jax = frameworks.name_of(call.model) == "jax"
        under_way = _CallUnderWay(
            groups_batches=is_jax and getattr(call.model, "steps_per_execution", 1) != 1
        )
        with contextlib.ExitStack() as stack:
            for name, read in _reads_of(call).items():
                if _is_py_dataset(read.dataset):
                    call = call.with_arguments(**{name: self._up_front.with_workers(read, stack)})
                elif not is_dataset(read.dataset):
                    continue
                elif not (self._is_up_front or _has_a_strategy(call.model) or self._must_wait(read.dataset)):
                    under_way.reads.append(read)
                elif (found := self._up_front.outcome(read)) is not None and name == "x":
                    call = call.with_input(found.dataset, found.after)
                elif found is not None:
                    call = call.with_arguments(**{name: found.dataset})
            self._calls.appendleft(under_way)
            stack.callback(self._end_call, under_way)
            began, result = time.time(), proceed(call)
        if (endings := sys.modules.get("tfspeed.optimized.endings")) is not None:
            endings.end_those_of_a_call(began)
        return result

    def _end_call(self, call: _CallUnderWay) -> None:
        self._calls.remove(call)
        for starter in call.starters:
            starter.pipeline.end_call()
            starter.follower = None

    def around_iterator(self, read: DatasetRead, proceed: Callable[[DatasetRead], Any]) -> Any:
        if not self._can_follow(read.dataset) or sys.modules["tensorflow"].inside_function():
            return proceed(read)
        _note_use_of_seeds(read.dataset)
        if any(call.groups_batches for call in tuple(self._calls)) and is_building_a_model(read.caller):
            starter = None  # The epochs will read another dataset.
        elif read.use == "keras":
            starter = self._starter_of_a_call(read.dataset, is_grouping_batches(read.caller))
        elif callers.takes_one_element() or is_a_strategy(read.caller):
            starter = None
        elif self._must_wait(read.dataset) or self._up_front.settles(read):
            found = self._up_front.outcome(replace(read, epochs=ASSUMED_EPOCHS, may_stop=True))
            return proceed(read) if found is None or found.dataset is read.dataset else iter(found.dataset)
        else:
            starter = self._starter(read, AccessPattern(read.use))
            starter.look_if_promising()
        return (
            proceed(read)
            if starter is None
            else starter.start(read.dataset, read.holder, lambda: proceed(read))
        )

    def before_read(self, read: DatasetRead) -> DatasetRead:
        if read.by_iterator or not self._can_follow(read.dataset):
            return read
        with sys.modules["tensorflow"].init_scope():
            _note_use_of_seeds(read.dataset)
            if not (
                read.in_graph
                or read.distributed
                or self._must_wait(read.dataset)
                or self._up_front.settles(read)
            ):
                starter = self._starter(read, AccessPattern(read.use, direct=True, may_stop=True))
                return replace(read, dataset=starter.dataset_for_a_graph(read.dataset))
        # A traced loop keeps its dataset for all the calls of its function.
        recurs = read.in_graph or self._up_front.settles(read)
        found = self._up_front.outcome(replace(read, epochs=ASSUMED_EPOCHS) if recurs else read)
        return read if found is None else replace(read, dataset=found.dataset)

    def _can_follow(self, dataset: Any) -> bool:
        from tfspeed.internals.data import datasets, rebuilding

        is_plain = datasets.is_eager(dataset) and not rebuilding.reads_optimized(dataset)
        return is_plain and not forks.is_child() and not self._background.is_closed

    def _must_wait(self, dataset: Any) -> bool:
        """Return whether the dataset's search cannot run beside the job."""
        from tfspeed.internals.data import datasets, outlines

        # Examining a loader calls it. And floats could be rounded otherwise from a moment that varies.
        calls_python = "pure-python" in self.settings.allow and not datasets.ends_unnoticed(dataset)
        return calls_python or outlines.must_repeat_exactly()

    def _starter_of_a_call(self, dataset: Any, is_remade: bool) -> "IteratorStarter | None":
        """Return the starter of a dataset that Keras reads, which may have added stages to the script's."""
        from tfspeed.internals.data import outlines

        for call in tuple(self._calls):
            reads = [read for read in call.reads if outlines.derives_from(dataset, read.dataset)]
            if reads:
                # Validation data may be the training data, or lie before it.
                is_later = reads[-1].dataset is not reads[0].dataset and outlines.derives_from(
                    reads[-1].dataset, reads[0].dataset
                )
                read = reads[-1 if is_later else 0]
                if is_remade:
                    dataset = call.remade.setdefault((read.use, outlines.outline(dataset)), dataset)
                others = [other for other in call.reads if other.use == "validation" and other not in reads]
                starters = [self._begun(call, each) for each in (replace(read, dataset=dataset), *others)]
                starters[0].follower = starters[-1].pipeline if others else None
                return starters[0]
        return None

    def _begun(self, call: _CallUnderWay, read: DatasetRead) -> "IteratorStarter":
        access = AccessPattern(read.use, direct=True, may_stop=read.steps is not None)
        starter = self._starter(read, replace(access, may_be_stopped=read.may_be_stopped))
        if starter not in call.starters:
            call.starters.append(starter)
            starter.pipeline.begin_call(read, self._work_of(read))
            starter.look_if_promising()
        return starter

    def _starter(self, read: DatasetRead, access: AccessPattern) -> "IteratorStarter":
        from tfspeed.optimized.takeover import needs_its_order
        from tfspeed.session.inputs.live_pipeline import LivePipeline
        from tfspeed.session.inputs.reading import IteratorStarter

        dataset, settings = read.dataset, self.settings
        if "reorder" in settings.allow and needs_its_order(dataset, read.holder):
            settings = replace(settings, allow=settings.allow - {"reorder"})
        starters = self._starters.get(dataset) or self._starters.set(dataset, {})
        if (key := (access.direct, access.may_stop, access.may_be_stopped, settings.allow)) not in starters:
            work = self._work_of(read)
            if not access.direct:
                access = replace(access, likely_epochs=epochs_around(read.caller, dataset))
            starters[key] = IteratorStarter(
                LivePipeline(
                    weakref.ref(dataset), settings, access, work, self._tallies, self._background, self._quiet
                )
            )
        return starters[key]

    def _work_of(self, read: DatasetRead) -> "SharedWork":
        from tfspeed.internals.data import outlines
        from tfspeed.session.inputs.live_pipeline import SharedWork

        return self._works.setdefault((read.use, outlines.outline(read.dataset)), SharedWork())


def _note_use_of_seeds(dataset: Any) -> None:
    from tfspeed.optimized import seed_uses

    seed_uses.note_use_of(dataset)


def _has_a_strategy(model: Any) -> bool:
    """Return whether the model reads through a strategy's own iterators, which cannot change over."""
    strategy = getattr(model, "distribute_strategy", None)
    return strategy is not None and "Default" not in type(strategy).__name__


def _reads_of(call: ModelCall) -> dict[str, DatasetRead]:
    """Return how the call reads its data, by the name of the argument that holds the data."""
    given, caller = call.arguments, call.caller
    if caller is None:
        return {}
    replicas = getattr(getattr(call.model, "distribute_strategy", None), "num_replicas_in_sync", 1)
    read = DatasetRead(
        given.get("x"), caller, call.method, steps=given.get("steps"), distributed=replicas > 1
    )
    read = replace(read, may_be_stopped=has_batch_hooks(given.get("callbacks")))
    if call.method != "fit":
        return {"x": read}
    epochs, every = epochs_of(given), given.get("validation_freq", 1)
    validations = len(every) if isinstance(every, Sized) else epochs // every
    held_out = replace(read, dataset=given.get("validation_data"), use="validation", epochs=validations)
    return {
        "x": replace(read, epochs=epochs, steps=given.get("steps_per_epoch")),
        "validation_data": replace(held_out, steps=given.get("validation_steps")),
    }


def _is_py_dataset(value: object) -> bool:
    return "keras" in sys.modules and sys.modules["keras"].utils.PyDataset in type(value).__mro__

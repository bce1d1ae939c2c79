"""Feed a dataset's batches to the device ahead of their steps, in their smallest form once that pays.

Keras's own iterator is read until the steps wait for it. The dataset's form is then cut in the background,
and later epochs read its head instead, with the orders that Keras's unread iterator has drawn.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tfspeed.adapters.inputs import FitInput, has_steady_shapes
from tfspeed.adapters.train_function import UNLIMITED
from tfspeed.compiler.analysis.facts import own_effect, written_variables
from tfspeed.compiler.frontend.lift import outline
from tfspeed.compiler.ir import Stage, walk
from tfspeed.compiler.ir.effects import OBSERVABLE
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget, is_searching, run_within
from tfspeed.experiment.job_clock import INPUT, charging
from tfspeed.failures import Guard
from tfspeed.internals import callers
from tfspeed.internals.data import rebuilding
from tfspeed.internals.data.switchable import dataset_read_by
from tfspeed.internals.keras import keras_models
from tfspeed.refusal import Refusal
from tfspeed.report import units
from tfspeed.runtime import device_memory
from tfspeed.runtime.device_memory import HOST
from tfspeed.training.step.feed.groups import Feed, Group, spec_of
from tfspeed.training.step.feed.reader import Packer, Reader

if TYPE_CHECKING:
    from tfspeed.optimized.bookmark import Bookmark
    from tfspeed.training.step.feed.split import SplitPipeline

# A cut is made once the steps wait for this share of their time, and later epochs would wait so long.
_SHARE_TO_CUT, _SECONDS_TO_CUT = 0.05, 0.5
_STEPS_TO_TELL, _MOST_SECONDS_CUTTING = 4, 60
_SLOWER = 1.1


def require_readable_ahead(
    model: keras.Model, dataset: tf.data.Dataset, is_arrays: bool, root: Stage | None = None
) -> Stage | None:
    """Return the pipeline, or raise Refusal unless nothing could tell that it is read ahead of the steps."""
    parts = tf.nest.flatten(dataset.element_spec)
    if not has_steady_shapes(parts) or not all(part.dtype.is_numeric or part.dtype.is_bool for part in parts):
        raise Refusal("not-dense", "only dense batches of numbers in one shape are sent ahead")
    if is_arrays:
        return None
    root = root or outline(rebuilding.as_written(dataset))
    seeds = keras_models.global_seed_generator()
    of_steps = {id(v.value.handle) for v in (*model.variables, *([seeds.state] if seeds else []))}
    if (
        any(own_effect(stage) & OBSERVABLE for stage in walk(root))
        or of_steps & written_variables(root).keys()
    ):
        raise Refusal("side-effects", "the pipeline calls Python or uses variables, which a step may change")
    if callers.catches_errors():
        raise Refusal("side-effects", "the script catches errors, which reading ahead could move")
    return root


def why_not_split(arguments: Mapping[str, Any]) -> Refusal | None:
    data = FitInput(arguments)
    if data.kind != "dataset":
        return Refusal("nothing-to-move", "it needs a tf.data pipeline")
    if data.step_limit:
        return Refusal(
            "own-order", "with steps_per_epoch or a limit on it, one iterator serves several epochs"
        )
    return None


@dataclass
class _Epoch:
    split: SplitPipeline | None = None
    iterator: Iterator[Any] | None = None  # the one that is read
    # The time and the step at which the second group was asked for. The first may have been compiled.
    began: tuple[float, int] | None = None
    steps: int = 0
    waited: float = 0.0
    seconds: float = 0.0
    is_settled: bool = True  # whether nothing was being prepared
    is_cold: bool = False  # whether it fills caches, so that its waits say nothing of later epochs


class PipelineBatches(Feed):
    def __init__(
        self,
        dataset: tf.data.Dataset,
        device: str,
        steps_left: Callable[[int], int],
        split: SplitPipeline | None = None,
        steps_to_come: Callable[[int], int] | None = None,
        may_batch: bool = False,
    ) -> None:
        """`steps_left` tells how many batches Keras would still read in the epoch, from a given step on.

        `steps_to_come` estimates that for the whole training. Only with it does the feed make a cut itself,
        for which it applies `batch-map` if it `may_batch`.
        """
        self.device, self._dataset, self._steps_left = device, dataset, steps_left
        self._split, self._steps_to_come, self._may_batch = split, steps_to_come, may_batch
        self._clock, self._weighs_cost = policy.current().clock, policy.current().weighs_cost
        self._packer = Packer(device, waits_for_programs=split is not None or not self._weighs_cost)
        self._reader: Reader | None = None
        self._group: Group | None = None
        self._ending: Callable[[], object] = tuple  # ends the reader, also once this feed is dropped
        self._epoch, self._finished_before = _Epoch(), 0
        self._marked: tuple[SplitPipeline, Bookmark] | None = None
        self._pace_as_it_was: float | None = None  # the seconds of a step in the last epoch without a cut
        self._tried: list[weakref.ref[tf.data.Dataset]] = []
        self._filled: weakref.ref[tf.data.Dataset] | None = None  # the last form whose caches were cold
        self._cutting: threading.Thread | None = None
        self._budget = Budget(0)  # of the last cut
        self._held_bytes = 0
        self._guard = Guard("moving a pipeline's last maps to the device", "They stay in the pipeline.")

    def before_iterator(self) -> None:
        self._end_reader()
        self._judge(self._epoch)
        self._marked = None
        if (last := self._epoch.split) is not None and last is not self._split:
            last.close()  # The cut of a later form needs its room.
        if (split := self._split) is not None and not split.has_failed:
            with self._guard:
                self._marked = split, split.bookmark()

    def begin_epoch(self) -> None:
        self._end_reader()
        self._epoch = _Epoch()

    def group_at(self, iterator: Iterator[Any], step: int) -> Group:
        if self._group is not None and step < self._group.stop:
            return self._group
        epoch, self._group = self._epoch, None
        if self._packer.device != HOST and device_memory.is_tight(self.device):
            self.release()
        if epoch.iterator is None:
            self._start(epoch, iterator)
        assert epoch.iterator is not None
        if self._reader is None or step >= self._reader.stop:
            self._end_reader()
            self._reader = Reader(
                epoch.iterator, step, step + self._steps_left(step), self._packer, epoch.split
            )
            self._ending = weakref.finalize(self, self._reader.end)
        asked = self._clock()
        with charging(INPUT):
            self._group = self._reader.next_group()
        if step:
            epoch.began = began = epoch.began or (asked, step)
            epoch.seconds, epoch.steps = asked - began[0], step - began[1]
            epoch.waited += self._clock() - asked
        if epoch.split is not None:
            self._held_bytes = max(self._held_bytes, epoch.split.held_bytes)
        epoch.is_settled &= epoch.split is None or self._packer.finished_on_device > self._finished_before
        self._cut_if_awaited(iterator, step)
        return self._group

    def form(self, batch: Any) -> tuple[Sequence[Any], tf.TensorSpec, Any]:
        stacks = [tf.TensorSpec([None, *part.shape], part.dtype) for part in tf.nest.flatten(batch)]
        return stacks, tf.TensorSpec([None], tf.int64), spec_of(batch)

    def release(self) -> None:
        for split in (self._split, self._epoch.split):
            self._packer.release(split)
        if self._reader is not None:
            self._reader.move_to_host()
        if self._group is not None:
            self._group.move_to_host()

    def close(self) -> None:
        self._end_reader()
        if self._cutting is not None:
            self._budget.limit(0)
            self._cutting.join()
        for split in filter(None, (self._split, self._epoch.split)):
            split.close()
        device_memory.give_back(self._packer)
        self._split = self._marked = None
        self._epoch = _Epoch()

    def summary(self) -> dict[str, str]:
        if not self._packer.finished_on_device:
            return {"augment-on-device": "batches are sent to the device ahead"} if self._packer.spec else {}
        held = f", from {units.size(self._held_bytes)} that stay there" * (self._held_bytes > 1 << 16)
        batches = units.counted(self._packer.finished_on_device, "step")
        return {"augment-on-device": f"the batches of {batches} were finished on the device{held}"}

    def _start(self, epoch: _Epoch, iterator: Iterator[Any]) -> None:
        epoch.iterator, marked, self._marked = iterator, self._marked, None
        self._finished_before = self._packer.finished_on_device
        if marked is not None and not getattr(iterator, "used", False):
            with self._guard, charging(INPUT):
                epoch.iterator, epoch.split = marked[0].iterator(marked[1]), marked[0]

    def _end_reader(self) -> None:
        self._ending()
        self._reader = self._group = None

    def _judge(self, epoch: _Epoch) -> None:
        """Give the cut up if an epoch with it was slower than the last one without."""
        if not epoch.steps or not self._weighs_cost:
            return
        pace = epoch.seconds / epoch.steps
        if epoch.split is None:
            self._pace_as_it_was = pace
        elif epoch.is_settled and self._pace_as_it_was and pace > _SLOWER * self._pace_as_it_was:
            epoch.split.release()

    def _cut_if_awaited(self, iterator: Iterator[Any], step: int) -> None:
        if self._steps_to_come is None or self._packer.device != self.device:
            return
        epoch, left = self._epoch, self._steps_left(step)
        later = self._steps_to_come(step) - (left if left + step < UNLIMITED else step)
        is_awaited = epoch.steps >= _STEPS_TO_TELL and epoch.waited > _SHARE_TO_CUT * epoch.seconds
        if self._weighs_cost and not (is_awaited and later * epoch.waited > _SECONDS_TO_CUT * epoch.steps):
            return
        form = dataset_read_by(iterator) or self._dataset
        has_caches = hasattr(form, "compilation") and bool(form.compilation.storages)
        if has_caches and self._weighs_cost and (self._filled is None or self._filled() is not form):
            self._filled, epoch.is_cold = weakref.ref(form), True
        is_busy = self._cutting is not None and self._cutting.is_alive()
        if epoch.is_cold or is_busy or any(tried() is form for tried in self._tried) or is_searching():
            return
        self._tried.append(weakref.ref(form))
        self._budget = budget = Budget(_MOST_SECONDS_CUTTING)
        self._cutting = threading.Thread(target=self._cut, args=(form, budget), name="tfspeed-feed")
        self._cutting.start()
        if not self._weighs_cost:
            self._cutting.join()

    def _cut(self, form: tf.data.Dataset, budget: Budget) -> None:
        def cut() -> None:
            # It brings the whole compiler with it, which most trainings do without.
            from tfspeed.training.step.feed.split import SplitPipeline

            # Raised again in another thread, a refusal would hold the dataset in a cycle.
            with contextlib.suppress(Refusal):
                self._split = SplitPipeline(form, self.device, batching=budget if self._may_batch else None)

        with self._guard:
            run_within(budget, cut)

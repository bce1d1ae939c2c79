"""Start each iterator over a script's dataset in its best form, and follow how it is read."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfspeed.autotune import search_policy
from tfspeed.autotune.verify import same_values
from tfspeed.experiment import policy
from tfspeed.experiment.budget import is_searching
from tfspeed.experiment.job_clock import SEARCH, charging
from tfspeed.failures import Guard
from tfspeed.internals.callers import Holder
from tfspeed.internals.data import datasets, forks, outlines
from tfspeed.internals.data.switchable import Switchable
from tfspeed.optimized import handover, replay
from tfspeed.optimized.bookmark import Bookmark, Generators, own_generators
from tfspeed.optimized.dataset import CompiledDataset
from tfspeed.optimized.seed_uses import SeedUses, seeds_of, uses_of
from tfspeed.optimized.takeover import why_not_search
from tfspeed.session.dispatch import as_ours
from tfspeed.session.inputs.background import CoreLoad
from tfspeed.session.inputs.live_pipeline import LivePipeline
from tfspeed.session.inputs.tally import PEEK_ELEMENTS

# Between two checks of whether a step of the search has ended, and of whether another should begin.
_SECONDS_WHILE_SEARCHING, _SECONDS_AT_REST = 0.02, 0.1
_LONGEST_STEP_SECONDS = 10.0  # A longer pause between two reads is taken for other work.
# An input is timed before it is read if a call promises so many elements, or if an epoch has so many.
_PROMISED_ELEMENTS, _LONG_EPOCH = 64, 1000
_ASSUMED_ELEMENTS = 10_000  # of an iterator that has no end in sight and cannot be changed later
# A bookmark serializes the arrays before each shuffle. An endless iterator has no other chance.
_BYTES_FOR_A_BOOKMARK, _BYTES_IF_ENDLESS = 32 << 20, 1 << 30
_ASSUMED_GAIN = 2.0
_LEFT_IF_ENDLESS = 3  # times what has been read
_SECONDS_TO_FILL = 0.2  # about the least that removing work takes
_GUARD = Guard("following the reading of a dataset", "That iterator goes on as it is.")


class IteratorStarter:
    """Makes the iterators of one `LivePipeline`."""

    def __init__(self, pipeline: LivePipeline) -> None:
        self.pipeline = pipeline
        self.follower: LivePipeline | None = None  # the validation data of the call that is reading this
        self._generators: Generators | None = None
        self._seeds: list[int] | None = None
        self._last: _Reading | None = None
        self._weighs_cost = policy.current().weighs_cost

    def look_if_promising(self) -> None:
        pipeline = self.pipeline
        promised = pipeline.promised()
        if promised is None:
            is_promising = pipeline.length > _LONG_EPOCH
        else:
            is_known = pipeline.work.alone is not None or not self._weighs_cost
            is_promising = promised > (PEEK_ELEMENTS if is_known else _PROMISED_ELEMENTS)
        if is_promising:
            pipeline.look()

    def start(self, dataset: tf.data.Dataset, holder: Holder | None, as_written: Callable[[], Any]) -> Any:
        """Return a new iterator. Where it cannot change over later, a search that it repays comes first."""
        pipeline = self.pipeline
        if self._last is not None:
            self._last.note_pace()
        pipeline.withdraw_if_slower()
        can_change = pipeline.fast is None and self._can_change(dataset)
        pipeline.is_changeable = True
        if pipeline.fast is None and pipeline.search is not None and not can_change:
            if (reason := why_not_search(dataset, holder, distributed=False)) is None:
                wait_if_repaid(pipeline, 0)
            else:
                pipeline.tally.note_as_written(reason)
                pipeline.is_changeable = False
        elif pipeline.fast is None and pipeline.search is not None and not pipeline.has_begun:
            _wait_if_slow_to_start(pipeline, dataset, holder)
        pipeline.advance()
        fast, bookmark = pipeline.fast, None
        if fast is not None and self._is_the_turn_of_the_written():
            fast = None
        elif fast is None and can_change:
            # The generators of a dataset that cannot be serialized are out of reach.
            with charging(SEARCH), contextlib.suppress(tf.errors.OpError):
                self._generators = own_generators(dataset) if self._generators is None else self._generators
                bookmark = Bookmark(self._generators)
        self._seeds = seeds_of(dataset) if self._seeds is None else self._seeds
        iterator = Switchable.adopt(as_written() if fast is None else iter(fast))
        uses = uses_of(iterator, self._seeds)
        if bookmark is not None:
            iterator.lock = threading.RLock()
        iterator.watcher = self._last = _Reading(pipeline, self.follower, holder, fast, bookmark, uses)
        pipeline.is_changeable &= bookmark is not None or not datasets.is_endless(dataset)
        return iterator

    def dataset_for_a_graph(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Return the form that a tf.function is to read as its argument, which is taken for one epoch."""
        pipeline = self.pipeline
        pipeline.expect(min(pipeline.length, _ASSUMED_ELEMENTS))
        if pipeline.length > PEEK_ELEMENTS:
            pipeline.look()
        wait_if_repaid(pipeline, 0)
        pipeline.advance()
        pipeline.note_read(min(pipeline.length, _ASSUMED_ELEMENTS), pipeline.fast is not None)
        return dataset if pipeline.fast is None else pipeline.fast

    def _can_change(self, dataset: tf.data.Dataset) -> bool:
        pipeline = self.pipeline
        is_endless = datasets.is_endless(dataset)
        if pipeline.length <= PEEK_ELEMENTS or not datasets.ends_unnoticed(dataset):
            return False
        if pipeline.length > _LONG_EPOCH:
            pipeline.wait_for_the_look()
        outcome = pipeline.outcome
        root = outcome and outcome.before
        if outcome and root and (outcome.complete or not handover.is_possible(root, dataset.options())):
            return False
        # A form that gives up the order cannot be wound forward.
        if is_endless and "reorder" in pipeline.settings.allow:
            return False
        if self._generators is not None or not any(outlines.reshuffling(dataset)):
            return True
        return outlines.bytes_in_memory(dataset) <= (
            _BYTES_IF_ENDLESS if is_endless else _BYTES_FOR_A_BOOKMARK
        )

    def _is_the_turn_of_the_written(self) -> bool:
        pipeline = self.pipeline
        record, promised = pipeline.tally.record, pipeline.promised()
        alone = None if record is None or record.stand_in else record.seconds_before
        left = pipeline.elements if promised is None else promised
        return self._weighs_cost and pipeline.pace.needs_a_turn(alone, left / pipeline.length)


def wait_if_repaid(pipeline: LivePipeline, position: float) -> None:
    """Wait for the search, if an iterator that cannot change over later would lose more by going on."""
    if (search := pipeline.search) is None:
        return
    left = pipeline.left_in_iterator(position)
    is_promised = pipeline.promised() is not None
    if not is_promised:
        pipeline.expect(left := left if math.isfinite(left) else _ASSUMED_ELEMENTS)
    pipeline.wait_for_the_look()
    seconds = search.input_seconds(left)
    with_trials = is_promised and search_policy.repays_trials(seconds, 0, has_removed_work=False)
    if with_trials or (seconds >= search_policy.SECONDS_TO_COMPILE / 2 and not search.has_compiled):
        pipeline.finish(with_trials)


def _wait_if_slow_to_start(pipeline: LivePipeline, dataset: tf.data.Dataset, holder: Holder | None) -> None:
    """Remove work first, where the job would sit idle while a shuffle fills, and again at a handover."""
    if (search := pipeline.search) is None or (lead := outlines.worked_on_before_the_first(dataset)) <= 1:
        return
    pipeline.wait_for_the_look()
    is_slow = search.input_seconds(lead) >= _SECONDS_TO_FILL
    if is_slow and why_not_search(dataset, holder, distributed=False) is None:
        pipeline.finish(with_trials=False)


class _Reading:
    """Watches one iterator: counts for its pipeline, and hands it over when a faster form is ready."""

    def __init__(
        self,
        pipeline: LivePipeline,
        follower: LivePipeline | None,
        holder: Holder | None,
        form: CompiledDataset | None,
        bookmark: Bookmark | None,
        seed_uses: SeedUses,
    ) -> None:
        self._pipeline, self._holder, self._form, self._bookmark = pipeline, holder, form, bookmark
        self._clock, self._weighs_cost = policy.current().clock, policy.current().weighs_cost
        self._follower, self._load, self._seed_uses = follower, CoreLoad(), seed_uses
        self._check_at = self._asked_at = self._got_at = -math.inf
        self._count, self._seconds, self._waited = 0, 0.0, 0.0
        self._is_endless = datasets.is_endless(pipeline.dataset())
        self._is_disturbed = not pipeline.elements or not pipeline.is_warm
        self._latest: tuple[int, Any] = (0, None)  # the number and the parts of an element that Python got

    def before_read(self, iterator: Switchable) -> None:
        if (now := self._clock()) >= self._check_at:
            self._guarded(self._check, iterator)
            now = self._clock()
            pause = _SECONDS_WHILE_SEARCHING if self._pipeline.is_busy else _SECONDS_AT_REST * iterator.used
            self._check_at = now + pause * self._weighs_cost
        self._asked_at = now

    def after_read(self, iterator: Switchable, count: int, element: Any, waited: float | None) -> None:
        now = self._clock()
        waited = now - self._asked_at if waited is None else waited
        pause = self._asked_at - self._got_at
        seconds = now - self._asked_at + (pause if pause < _LONGEST_STEP_SECONDS else 0)
        self._count, self._seconds, self._waited = (
            self._count + count,
            self._seconds + seconds,
            self._waited + waited,
        )
        self._got_at = now
        self._seed_uses.note_use()
        self._pipeline.note_read(count, self._form is not None, seconds, waited)
        if element is not None and self._bookmark is not None:
            self._latest = iterator.count, tf.nest.flatten(element)  # The script may change a dictionary.

    def before_uncounted_reads(self, iterator: Switchable) -> None:
        self._guarded(self._take_the_last_chance, iterator)

    def note_pace(self) -> None:
        """Let this epoch count towards the comparison of the forms, if nothing else has changed its pace."""
        is_current = self._form is None or self._form is self._pipeline.fast
        if is_current and not self._is_disturbed and self._count > PEEK_ELEMENTS:
            seconds, waited = self._seconds / self._count, self._waited / self._count
            self._pipeline.pace.note_epoch(self._form is not None, seconds, waited)
        self._is_disturbed = True

    def _guarded(self, step: Callable[[Switchable], None], iterator: Switchable) -> None:
        iterator.watcher = None
        if not forks.is_child():
            with _GUARD:
                as_ours(step, iterator)
                iterator.watcher = self

    def _check(self, iterator: Switchable) -> None:
        pipeline = self._pipeline
        self._note_first_read(iterator)
        rest = pipeline.left_in_iterator(iterator.count)
        # Removing work costs little, and its gain grows with how soon it comes. Trials wait for real reading.
        is_early = self._is_endless and not (pipeline.search and pipeline.search.has_compiled)
        expected = rest if math.isfinite(rest) else _LEFT_IF_ENDLESS * iterator.count * is_early
        pipeline.expect(expected if iterator.count > PEEK_ELEMENTS else 0)
        if not self._weighs_cost and iterator.count > PEEK_ELEMENTS:
            pipeline.expect(max(rest, 1))
        has_a_free_core = self._load.leaves_a_core_for_a_search()
        self._hand_over(iterator)
        self._advance(pipeline, has_a_free_core)
        self._hand_over(iterator)
        if self._follower is not None and pipeline.has_begun and not pipeline.is_busy:
            self._follower.has_begun = True
            self._advance(self._follower, has_a_free_core)

    def _advance(self, pipeline: LivePipeline, has_a_free_core: bool) -> None:
        pipeline.advance()
        self._is_disturbed |= is_searching()
        # Side by side both would only be slower, and the steps in between would have to be wound past.
        if pipeline.is_busy and not has_a_free_core:
            pipeline.wait_for_the_step()

    def _note_first_read(self, iterator: Switchable) -> None:
        if not iterator.used and self._bookmark is not None:
            self._bookmark.note_first_read(outlines.seed_variables(self._pipeline.dataset()))

    def _take_the_last_chance(self, iterator: Switchable) -> None:
        pipeline = self._pipeline
        rest = pipeline.left_in_iterator(iterator.count)
        rest = rest if math.isfinite(rest) else _ASSUMED_ELEMENTS
        if self._bookmark is not None:
            self._note_first_read(iterator)
            pipeline.expect(rest)
            pipeline.look()
            wait_if_repaid(pipeline, iterator.count)
            pipeline.advance()
            self._hand_over(iterator)
        self._give_up_changing()
        self._is_disturbed = True
        pipeline.note_read(rest, self._form is not None)

    def _hand_over(self, iterator: Switchable) -> None:
        pipeline, bookmark = self._pipeline, self._bookmark
        fast, search = pipeline.fast, pipeline.search
        if bookmark is None or fast is None or fast is self._form or search is None:
            return
        if iterator.ended or (search.is_timing and self._form is not None):
            return
        # Winding forward reads as much again, at the new form's speed.
        gain = _ASSUMED_GAIN if self._form is None else search.gain_of_trials
        left = pipeline.left_in_iterator(iterator.count)
        left = left if math.isfinite(left) else _LEFT_IF_ENDLESS * iterator.count
        if iterator.count > left * (gain - 1) and self._weighs_cost:
            return
        reason: str | None = None
        written = fast.compilation.lifted.root
        if iterator.used and self._seed_uses.uses_by_others(replay.seeds_drawn_in_mid_stream(written)):
            reason = handover.SHARED_SEEDS
        elif not iterator.used or handover.is_possible(written, fast.options()):
            with charging(SEARCH), tf.init_scope():
                reason = handover.hand_over(iterator, fast, bookmark, self._holder, self._is_expected)
            if reason is None:
                self._form, self._is_disturbed = fast, True
                pipeline.note_wound(iterator.count)
                return
        self._give_up_changing()
        if reason is not None:
            pipeline.tally.note_as_written(reason)

    def _give_up_changing(self) -> None:
        self._bookmark, self._latest = None, (0, None)
        self._pipeline.is_changeable &= not self._is_endless

    def _is_expected(self, number: int, element: Any) -> bool:
        if number != self._latest[0]:
            return True
        old, new = (tf.nest.flatten(each, expand_composites=True) for each in (self._latest[1], element))
        pairs = ((a, b) for a, b in zip(old, new, strict=True) if tf.is_tensor(a) and a.dtype != tf.variant)
        return all(a.shape == b.shape and same_values(a, b) for a, b in pairs)

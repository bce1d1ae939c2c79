"""Let the pipeline as written take over an optimized dataset's iterator where the program could tell.

A saved state fits only the stages that it came from, and an error takes other examples with it once stages
have moved. So at the first error, or once the iterator is given to anything that can save it, the pipeline as
written starts with the same shuffle orders and seeds, and is fast-forwarded past what has been handed out.

A pipeline thus has two *forms*: the fast one, and the one as written. An iterator is *held* if the program
gets the object itself, and not only a loop over it. `_choose_form` decides what a new iterator reads, and
`Takeover` listens to what then happens to it.
"""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis import late_errors
from tfspeed.compiler.analysis.facts import may_fail, written_variables
from tfspeed.compiler.backend.lower import too_large_to_serialize
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Shuffle, Stage
from tfspeed.failures import Guard
from tfspeed.internals import callers
from tfspeed.internals.callers import Holder
from tfspeed.internals.data import datasets, forks, rebuilding
from tfspeed.internals.data.iterator_states import ShuffleGenerator
from tfspeed.internals.data.side_tables import SideTable
from tfspeed.internals.data.switchable import Listener, Switchable
from tfspeed.optimized import endings, replay, seed_uses, unread
from tfspeed.optimized.bookmark import Bookmark, Generators, move_generators
from tfspeed.optimized.dataset import CompiledDataset

# Seconds of reading to do again, only so that a program that will crash gets its last good batches.
_MOST_SECONDS_TO_REREAD = 10.0
SAVED = "the program holds an iterator that it may save"
CAUGHT = "the program catches errors, which the rewrites could move to another batch"
_TOO_LARGE = "its arrays are too large for the examples left in a shuffle's buffer to be checked"
_FAILED = "an example raised an error"
_GUARD = Guard("preparing an iterator", "An optimized dataset is read as written this time.")
_forms: SideTable["PipelineForms"] = SideTable()


def forms_of(dataset: tf.data.Dataset) -> "PipelineForms":
    return _forms.get(dataset) or _forms.set(dataset, PipelineForms(dataset))


def why_not_search(dataset: tf.data.Dataset, holder: Holder | None, distributed: bool) -> str | None:
    """Return why the reader would get the dataset as written, whatever a search found."""
    # Replicas read through an iterator that nothing can take over after an error.
    if distributed and callers.catches_errors() and PipelineForms(dataset).may_fail:
        return CAUGHT
    return None if holder is None or PipelineForms(dataset).may_be_held(holder) else SAVED


def needs_its_order(dataset: tf.data.Dataset, holder: Holder | None) -> bool:
    """Return whether the holder would get the dataset as written, if a rewrite gave up its order."""
    return holder is not None and not PipelineForms(dataset).is_never_saved(holder)


class PipelineForms:
    """Holds what a takeover must know of a dataset. It lives with the dataset, and must not keep it alive."""

    def __init__(self, dataset: tf.data.Dataset, generators: Generators | None = None) -> None:
        """`generators` are those of an iterator that is already running."""
        if generators is not None:
            self.generators = generators
        optimized = rebuilding.optimized_in(dataset)
        uses = [fast.compilation for fast in optimized if isinstance(fast, CompiledDataset)]
        self._lifted = uses[0].lifted if isinstance(dataset, CompiledDataset) else lift(copy.copy(dataset))
        self.root, self.options = self._lifted.root, dataset.options()
        self.may_fail = may_fail(self.root)
        self.errors_come_early = any(replay.errors_may_come_early(use.root) for use in uses)
        self.errors_come_late = any(replay.errors_may_come_late(use.lifted.root, use.root) for use in uses)
        late = (late_errors.shuffles_that_hold_back_errors(use.lifted.root, use.root) for use in uses)
        self.late_shuffles = {name for names in late for name in names}
        self._keeps_order = all(replay.keeps_order(use.root) for use in uses)
        # The id of its seed tensor names a shuffle in both forms.
        self._shuffles = {id(stage.arguments["seed"]): stage for stage in replay.reshuffling(self.root)}
        self._unseeded = [key for key, stage in self._shuffles.items() if not replay.is_seeded(stage)]
        self.seeds, self.later_seeds = (
            seed_uses.seeds_of(dataset),
            replay.seeds_drawn_in_mid_stream(self.root),
        )
        self.has_unseeded_orders = bool(self._unseeded)
        self._held_forms: tuple[tf.data.Dataset, tf.data.Dataset] | None = None

    @cached_property
    def can_restart_shuffles(self) -> bool:
        seeded = filter(replay.is_seeded, self._shuffles.values())
        return not any(too_large_to_serialize(stage, self._lifted) for stage in seeded)

    @cached_property
    def replayable(self) -> bool:
        """Return whether the form as written can be fast-forwarded to wherever the fast form has got."""
        return self._keeps_order and replay.is_exact(self.root, self.options) and self.can_restart_shuffles

    @cached_property
    def generators(self) -> Generators:
        """Return the generator of each shuffle's orders."""
        # Nobody can tell an unseeded shuffle's own generator from a new one, which costs no serializing.

        def generator(stage: Stage) -> tf.Tensor | None:
            if not replay.is_seeded(stage):
                return None
            return datasets.hidden_arguments(stage.owner, stage.op)["seed_generator"]

        return {key: ShuffleGenerator(generator(stage)) for key, stage in self._shuffles.items()}

    @cached_property
    def _shuffles_to_check(self) -> list[Shuffle]:
        return late_errors.those_to_check(self.late_shuffles, self.root)

    @property
    def may_hide_an_error(self) -> bool:
        """Return whether a shuffle holds back errors, and its examples have not all been seen to pass."""
        return not all(map(unread.is_sound, self._shuffles_to_check))

    def ending(self, bookmark: Bookmark, holder: Holder | None) -> endings.Ending | None:
        if not self.may_hide_an_error:
            return None
        return endings.Ending(self._shuffles_to_check, self._lifted, self.options, bookmark, bool(holder))

    def may_be_held(self, holder: Holder) -> bool:
        """Return whether an iterator could be taken over at any place where it can be saved."""
        return not replay.expects_checkpoints(self.options) and (
            self.replayable or self.is_never_saved(holder)
        )

    def is_never_saved(self, holder: Holder) -> bool:
        return self.can_restart_shuffles and replay.cannot_be_saved(self.root, self.options, holder)

    def for_a_holder(self, dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, tf.data.Dataset]:
        """Return the fast form and the one as written, with the same orders even where they have no seed."""
        if self._held_forms is None:
            generators = {key: self.generators[key].handle for key in self._unseeded}
            fast = rebuilding.with_generators(dataset, generators)
            self._held_forms = (
                rebuilding.counting(fast)
                if self.replayable or self.may_hide_an_error
                else rebuilding.bare(fast),
                rebuilding.with_generators(rebuilding.as_written(dataset), generators),
            )
        return self._held_forms


def new_iterator(dataset: tf.data.Dataset, holder: Holder | None) -> tuple[Iterator[Any], Listener | None]:
    form, listener = dataset._original if isinstance(dataset, datasets.Optimized) else dataset, None
    endings.end_the_collected()
    with _GUARD:
        seed_uses.note_use_of(dataset)
        form, listener = _choose_form(dataset, holder)
    if isinstance(form, datasets.Optimized):
        return form._start(), listener
    return datasets.iterator(rebuilding.bare(form) if form is dataset else form), listener


def _choose_form(dataset: tf.data.Dataset, holder: Holder | None) -> tuple[tf.data.Dataset, Listener | None]:
    """Return the form to read, which is the one as written if a later takeover could not be exact."""
    if forks.is_child():
        return rebuilding.as_written(dataset), None
    forms = forms_of(dataset)
    if holder is None:
        # A loop ends at its first error, so only the place of that matters.
        if not (forms.errors_come_early or forms.errors_come_late):
            return dataset, None
        if not (forms.errors_come_late or forms.has_unseeded_orders) and forms.replayable:
            return dataset, Takeover(dataset, forms, None, None, Bookmark(forms.generators))
        reason = CAUGHT if callers.catches_errors() else None
        if forms.may_hide_an_error and not forms.can_restart_shuffles:
            reason = _TOO_LARGE
        if not (reason or forms.may_hide_an_error):
            return dataset, None
    else:
        reason = None if forms.may_be_held(holder) else SAVED
    if reason is None:
        fast, written = forms.for_a_holder(dataset)
        return fast, Takeover(dataset, forms, holder, written, Bookmark(forms.generators))
    _report_takeover(dataset, reason)
    return rebuilding.as_written(dataset), None


@dataclass
class Takeover:
    """Puts the pipeline as written in the place of one iterator of the fast form."""

    dataset: tf.data.Dataset
    forms: PipelineForms
    holder: Holder | None
    written: tf.data.Dataset | None
    bookmark: Bookmark
    started: float = field(default_factory=time.perf_counter)
    takes_over_next: bool = False  # whether reading on after the last error starts a takeover
    had_errors: bool = False  # whether any error has passed without one
    # Where other iterators have left its seeds, by the number of elements that it had given by then.
    _jumps: dict[int, Bookmark] = field(default_factory=dict)
    _last_orders: list[bytes] = field(default_factory=list)
    _uses_by_others: int = 0

    def __post_init__(self) -> None:
        self._ending = self.forms.ending(self.bookmark, self.holder)

    def at_the_end(self, iterator: Switchable) -> None:
        if self._ending is not None:
            self._ending.raise_error(iterator)

    def when_dropped(self, iterator: Switchable) -> None:
        if self._ending is not None:
            self._ending.raise_error_soon(iterator)

    def before_read(self, iterator: Switchable) -> None:
        if self._ending is not None:
            self._ending.note_read(iterator)
        if self.forms.seeds and not iterator.in_graph:
            self._note_jump(iterator, iterator.count)
            seed_uses.uses_of(iterator, self.forms.seeds).note_use()

    def _note_jump(self, iterator: Switchable, position: int) -> None:
        """Note where the seeds stand, if another iterator has drawn from them since the last read."""
        forms = self.forms
        uses = seed_uses.uses_of(iterator, forms.seeds).uses_by_others(forms.later_seeds)
        if uses > self._uses_by_others and iterator.used and forms.replayable:
            with tf.init_scope():
                orders = [tf.io.serialize_tensor(at).numpy() for at in self.bookmark.positions().values()]
                # Iterators that take turns would otherwise leave one for each element.
                if self._jumps and orders == self._last_orders:
                    self._jumps.popitem()
                self._jumps[position], self._last_orders = Bookmark(self.bookmark.generators), orders
                self._jumps[position].note_first_read(list(written_variables(forms.root).values()))
        self._uses_by_others = uses

    def before_first_read(self, iterator: Switchable, in_graph: bool) -> None:
        forms = self.forms
        # No listener hears of an error inside a graph, and some errors cannot be put back in their place.
        too_late_then = in_graph or forms.errors_come_late or not forms.replayable
        if too_late_then and forms.may_fail and self._can_fast_forward(iterator) and callers.catches_errors():
            self._take_over(iterator, CAUGHT)
            return
        if (forms.replayable or self._ending) and not iterator.used:
            self.bookmark.note_first_read(list(written_variables(forms.root).values()))
        if self._ending is not None:
            self._ending.note_read(iterator)

    def after_error(self, iterator: Switchable, error: tf.errors.OpError) -> None:
        # Fast-forwarding takes as long as reading did. An error that is in its place need not wait for that.
        exact = self._can_fast_forward(iterator) and not (self.forms.errors_come_late or iterator.failures)
        self.takes_over_next = exact and type(error).__name__ in callers.DATA_ERRORS
        self.had_errors |= not self.takes_over_next
        is_early = time.perf_counter() - self.started < _MOST_SECONDS_TO_REREAD
        if self.takes_over_next and self.forms.errors_come_early and (is_early or callers.catches_errors()):
            self._take_over(iterator, _FAILED)

    def before_reading_on(self, iterator: Switchable) -> None:
        if self.takes_over_next:
            self._take_over(iterator, _FAILED)

    def when_tracked(self, iterator: Switchable) -> None:
        # Fast-forwarding takes as long as reading did, so it is not put off until the first save.
        savable = self.holder and not replay.cannot_be_saved(self.forms.root, self.forms.options, self.holder)
        if savable and self._can_fast_forward(iterator):
            self._take_over(iterator, SAVED)

    def before_restore(self, iterator: Switchable) -> None:
        self._take_over(iterator, SAVED)

    def before_save(self, iterator: Switchable) -> None:
        # At the end, a stage that cannot be saved is gone.
        if self._can_fast_forward(iterator) or iterator.ended:
            self._take_over(iterator, SAVED)
        else:
            iterator.require_savable()
            raise tf.errors.FailedPreconditionError(None, None, "The iterator depends on external state.")

    def _can_fast_forward(self, iterator: Switchable) -> bool:
        is_counted = self.holder is not None or not iterator.in_graph
        return not iterator.used or (self.forms.replayable and is_counted)

    def _take_over(self, iterator: Switchable, reason: str) -> None:
        if iterator.used:
            self.at_the_end(iterator)  # Fast-forwarding would pass over an error that has been held back.
        position: float | None = None  # the elements to skip, or None where nothing has been read
        if iterator.used and self._can_fast_forward(iterator):
            # A graph that has captured the iterator need not have read it yet.
            may_be_unread = iterator.in_graph and reason == SAVED
            position = iterator.elements_handed_out() or (None if may_be_unread else 0)
        elif iterator.ended:
            position = math.inf
        written = rebuilding.as_written(self.dataset) if self.written is None else self.written
        iterator.stop()
        if position and math.isfinite(position):
            self._note_jump(iterator, int(position))
        # Other iterators may have drawn orders meanwhile, and those stay drawn.
        now = self.bookmark.positions(
            but=() if position is None else replay.restarted_shuffles(self.forms.root)
        )
        self.bookmark.return_to_making()
        iterator.start(written)
        iterator.is_taken_over = True
        if position is not None:
            self.bookmark.return_to_first_read()
            had_errors, done = self.had_errors or iterator.in_graph, 0
            for place, jump in self._jumps.items():
                iterator.skip(place - done, 0, had_errors)
                jump.return_to_first_read()
                done = place
            iterator.skip(position - done, iterator.failures, had_errors)
        # Where nothing has been read again, the first read still has its orders to draw.
        if position != 0 or iterator.failures:
            move_generators(now)
        _report_takeover(self.dataset, reason)


def _report_takeover(dataset: tf.data.Dataset, reason: str) -> None:
    if isinstance(dataset, CompiledDataset) and dataset.on_takeover is not None:
        dataset.on_takeover(reason)

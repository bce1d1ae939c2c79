"""Hand a running iterator over to a faster form of its pipeline.

The fast form starts from the iterator's bookmark, with the same orders and seeds, and is wound forward past
what has been handed out. That also fills its caches. This is the reverse of a takeover.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.ir import Batch, Kind, Map, Shuffle, Stage, Trait, families, walk
from tfspeed.internals import callers
from tfspeed.internals.callers import Holder
from tfspeed.internals.data import datasets, rebuilding
from tfspeed.internals.data.switchable import Switchable
from tfspeed.optimized import replay, takeover
from tfspeed.optimized.bookmark import Bookmark, move_generators
from tfspeed.optimized.dataset import CompiledDataset

_NOT_REPEATABLE = "a second reading would not meet the same examples"
SHARED_SEEDS = "another iterator has drawn from the same shuffle or seed meanwhile"
_OTHER_ELEMENTS = "a second reading did not give the same elements"


def is_possible(root: Stage, options: tf.data.Options) -> bool:
    """Return whether a second reading of the pipeline as written is sure to lead to the same place."""
    stages = list(walk(root))
    # What the user's cache has taken in so far would be thrown away.
    if not replay.is_exact(root, options) or any(map(barriers.is_cache, stages)):
        return False
    # The script may have changed or moved the files that it has read.
    if any(_picks_by_value(stage) and _opens_files_in_a_map(stage) for stage in stages):
        return False
    reads_files = any(op in families.RECORD_READERS | families.FILE_READS for op in _op_types(root))
    return not (reads_files and _stops_first(root)) or any(stage.has(Trait.REPEATS) for stage in stages)


def _picks_by_value(stage: Stage) -> bool:
    if stage.kind is Kind.DIRECTED_INTERLEAVE:
        return _opens_files_in_a_map(stage.inputs[0])
    return not (isinstance(stage, Map | Batch | Shuffle) or stage.has(Trait.IGNORES_VALUES))


def _opens_files_in_a_map(end: Stage) -> bool:
    return not families.FILE_READS.isdisjoint(_op_types(end))


def _op_types(end: Stage) -> set[str]:
    return {kind for stage in walk(end) for kind in (stage.op, *(op.type for op in stage.all_ops()))}


def _stops_first(root: Stage) -> bool:
    """Return whether the old form must end before the new one starts, since both would draw from one seed."""
    return bool(replay.seeds_drawn_in_mid_stream(root))


def hand_over(
    iterator: Switchable,
    fast: CompiledDataset,
    bookmark: Bookmark,
    holder: Holder | None,
    is_expected: Callable[[int, Any], bool],
) -> str | None:
    """Let the iterator go on in the fast form, or return why it goes on as written.

    `is_expected` tells whether the element of this number, counted from 1, is the one that was handed out.
    """
    forms = takeover.PipelineForms(fast, bookmark.generators)
    has_no_place = iterator.has_failed or iterator.in_graph or iterator.is_taken_over
    if has_no_place or (iterator.used and not forms.replayable):
        return _NOT_REPEATABLE
    if holder is not None and not forms.may_be_held(holder):
        return takeover.SAVED
    if iterator.was_saved or (iterator.is_tracked and not forms.is_never_saved(holder or Holder.ITER)):
        return takeover.SAVED
    if forms.errors_come_late and callers.catches_errors():
        return takeover.CAUGHT
    counting, written = forms.for_a_holder(fast)
    # Other iterators may have drawn orders meanwhile, and those stay drawn.
    now = bookmark.positions(but=replay.restarted_shuffles(forms.root) if iterator.used else ())
    is_stopped, has_changed = iterator.used and _stops_first(forms.root), False
    has_unseeded_draws = any(map(replay.draws_unseeded, walk(forms.root)))
    try:
        if is_stopped:
            iterator.stop_working()
        wound = _wound(counting, bookmark, iterator, (lambda *_: True) if has_unseeded_draws else is_expected)
        if wound is not None:
            iterator.continue_with(wound, fast)
            has_changed = True
    finally:
        # Whatever went wrong, the iterator must not be left at its end.
        if is_stopped and not has_changed:
            iterator.stop()
            bookmark.return_to_making()
            iterator.start(written)
            bookmark.return_to_first_read()
            iterator.skip(iterator.count, 0, had_errors=False)
        move_generators(now)
    if not has_changed:
        return _OTHER_ELEMENTS
    needs_a_listener = holder is not None or forms.errors_come_early or forms.errors_come_late
    iterator.listener = (
        takeover.Takeover(fast, forms, holder, written, bookmark) if needs_a_listener else None
    )
    return None


def _wound(
    form: tf.data.Dataset, bookmark: Bookmark, old: Switchable, is_expected: Callable[[int, Any], bool]
) -> Any:
    """Return an iterator over the form at the place of `old`, or None if it has met anything else."""
    bookmark.return_to_making()
    new: Any = datasets.iterator(rebuilding.bare(form))
    if old.used:
        bookmark.return_to_first_read()
    has_arrived = False
    try:
        with contextlib.suppress(tf.errors.OpError):
            has_arrived = all(is_expected(number, new.get_next()) for number in range(1, old.count + 1))
    finally:
        # Also after Ctrl-C, or it would read ahead and take draws from the form that goes on.
        if not has_arrived:
            Switchable.adopt(new).stop()
    return new if has_arrived else None

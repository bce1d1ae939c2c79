"""Choose the form for a reader whose iterators no listener hears of: a graph, a strategy, or `reduce`.

Nothing tells where such a reader stops, so it must not get a shuffle that could hold back an error. It gets
the fast form once every example has been seen to pass, and otherwise the result of a search of its own.
"""

import time

import tensorflow as tf

from tfspeed.compiler.analysis import late_errors
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.facts import analyse
from tfspeed.compiler.ir import Shuffle
from tfspeed.failures import Guard
from tfspeed.internals import callers
from tfspeed.internals.data import forks, outlines, rebuilding
from tfspeed.internals.data.handles import Reader, batch_size_to_split
from tfspeed.internals.data.side_tables import SideTable
from tfspeed.optimized import unread
from tfspeed.optimized.dataset import CompiledDataset
from tfspeed.optimized.takeover import PipelineForms, forms_of

_SECONDS_TO_CHECK = 5.0  # Beyond that, another search is likely to be over sooner.
_FEW_ELEMENTS = 16  # They repay neither a check nor a search.
_GUARD = Guard("preparing a dataset for a tf.function or a strategy", "It is read as written there.")
_checked: SideTable[bool] = SideTable(shared_by_copies=True)  # by shuffle, whatever came of it
_searched: SideTable[tf.data.Dataset] = SideTable()


def form_for(dataset: tf.data.Dataset, reader: Reader) -> tf.data.Dataset:
    """Return what the reader is to get in place of a dataset that is, or reads, an optimized one."""
    with _GUARD:
        uses = [fast for fast in rebuilding.optimized_in(dataset) if isinstance(fast, CompiledDataset)]
        if uses := [fast for fast in uses if not fast.access.distributed]:
            return _chosen(dataset, uses, reader)
        return dataset
    return rebuilding.as_written(dataset)


def _chosen(dataset: tf.data.Dataset, uses: list[CompiledDataset], reader: Reader) -> tf.data.Dataset:
    forms = forms_of(dataset)
    # A graph's iterator ends at its first error. A strategy's may be read on.
    is_one_call = reader in (Reader.GRAPH, Reader.TO_THE_END)
    could_tell = (forms.errors_come_early or forms.errors_come_late) if is_one_call else forms.may_fail
    if could_tell and callers.catches_errors():
        return rebuilding.as_written(dataset)
    doubtful = [(fast, shuffle) for fast in uses for shuffle in _doubtful_shuffles(fast, forms)]
    if reader is Reader.TO_THE_END:
        later = analyse(forms.root, AccessPattern()).downstream if doubtful else {}
        stops = any(isinstance(stage, Shuffle) and after.stops_early for stage, after in later.items())
        return rebuilding.as_written(dataset) if stops else dataset
    is_shared_alike = _is_shared_out_alike(dataset, reader)
    if is_shared_alike and not doubtful:
        return dataset
    if outlines.most_elements(dataset) <= _FEW_ELEMENTS or forks.is_child():
        return rebuilding.as_written(dataset)
    if is_shared_alike and all(_passes(*each) for each in doubtful):
        return dataset
    if (other := _searched.get(dataset)) is None:
        written, search = rebuilding.as_written(dataset), uses[0].search_again
        other = _searched.set(
            dataset, search(written, AccessPattern(distributed=True)) if search else written
        )
    return other


def _is_shared_out_alike(dataset: tf.data.Dataset, reader: Reader) -> bool:
    """Return whether each replica would get the examples that it gets of the pipeline as written."""
    if reader is Reader.REPLICAS:
        return batch_size_to_split(dataset) == batch_size_to_split(rebuilding.as_written(dataset))
    return reader is not Reader.WORKERS


def _doubtful_shuffles(fast: CompiledDataset, forms: PipelineForms) -> list[Shuffle]:
    """Return the shuffles, as written, that may hold back an error which this reader would never get."""
    written, access = fast.compilation.lifted.root, fast.access
    if not forms.errors_come_late or late_errors.reads_whole_epochs(written, access):
        return []
    shuffles = late_errors.shuffles_after_fallible_work(written)
    late = [s for s in shuffles if late_errors.name_of(s) in forms.late_shuffles and not unread.is_sound(s)]
    # Where the search has seen the danger, it has moved no work.
    return [] if late and late_errors.could_be_lost(written, access) else late


def _passes(fast: CompiledDataset, shuffle: Shuffle) -> bool:
    if not _checked.get(shuffle.owner):
        _checked.set(shuffle.owner, True)
        with tf.device("/CPU:0"):
            unread.check_all(shuffle, fast.compilation.lifted, time.monotonic() + _SECONDS_TO_CHECK)
    return unread.is_sound(shuffle)

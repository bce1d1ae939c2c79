"""Find predictions that come in a shuffled order, and are then compared with labels in another."""

import ast
import itertools
import linecache
import re
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.barriers import is_cache
from tfspeed.compiler.ir import Kind, Shuffle, Stage, walk
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings import labels, script
from tfspeed.diagnosis.findings.pairs.flows import is_flow
from tfspeed.diagnosis.findings.pairs.partners import Partner, partners_of
from tfspeed.diagnosis.findings.pairs.zips import examples_in
from tfspeed.diagnosis.findings.subject import Examined, finding, is_reshuffle, line_that_made, mention
from tfspeed.internals.data import datasets
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_LISTS = ("classes", "labels", "file_paths", "filenames", "filepaths")  # that loaders keep in their own order
_LEAST_ROWS, _ROWS_COMPARED = 20, 256
# A loop with one of these makes predictions of its own, or needs no order.
_FEEDING = re.compile(
    r"\b(predict\w*|model|net|\w+_step|adapt)\(|training=False"
    r"|for \(?(?P<x>\w+),.*(?<![.\w])(?!len|list|zip|enumerate|print)\w+\((?P=x)[,)]",
    re.DOTALL,
)
_COUNTING = re.compile(r"sum\(1\b|len\(list\(|\+= *(1\b|len\()|\b(Counter|bincount|unique)\(")
_MOST_KEPT = 16
_IN_ONE_LOOP = (
    "Take labels and predictions from one loop, with `model.predict_on_batch(x)`, or leave the shuffle out "
    "of this dataset."
)
_COST = "each prediction is compared with the label of another example, so the scores are those of chance"


@dataclass(frozen=True)
class _Reading:
    shuffle: weakref.ref[Any]
    cuts: tuple[object, ...]  # the takes and skips behind the shuffle, which tell a peek from the whole
    finding: Finding | None  # if its inputs have been read for predictions
    is_one_sided: bool  # whether a loop has collected only its inputs, or only its labels


@dataclass
class PredictionOrders:
    """Remembers which reshuffling datasets `predict` and loops have read since the last training."""

    _readings: list[_Reading] = field(default_factory=list)
    _has_trained: bool = False

    def forget(self) -> None:
        self._readings, self._has_trained = [], True

    def predicted(self, pipeline: Examined, caller: FrameType | None) -> Iterator[Finding]:
        if (shuffle := _reshuffle(pipeline.root)) is None:
            yield from _shuffled_once(pipeline, caller)
            return
        found = finding(
            "shuffled-predictions",
            "wrong",
            pipeline.place,
            f"predict() reads a dataset that {_name_of(shuffle)} puts in another order each time",
            _COST,
            _IN_ONE_LOOP,
        )
        count, partners = examples_in(pipeline.root), list(partners_of(caller))
        if not _is_a_peek(pipeline) and any(_is_of_each_example(each, count) for each in partners):
            yield found
        if partners:
            yield from self._note(pipeline, shuffle, found)

    def read_by_a_loop(self, pipeline: Examined) -> Iterator[Finding]:
        if pipeline.place is None or (shuffle := _reshuffle(pipeline.root)) is None:
            return
        text, place = _statement_at(pipeline.place), pipeline.place
        parts = script.parts_collected(place.file, place.line)
        # Before a training, the inputs alone serve for statistics, and the labels for weights.
        if parts == {0} and (self._has_trained or _FEEDING.search(text)) and not _is_a_peek(pipeline):
            which = _name_of(shuffle)
            cause = "this loop takes the inputs and another the labels, from a dataset that "
            cause += f"{which} puts in another order each time"
            cure = "Collect both in one loop, or leave the shuffle out of this dataset."
            yield from self._note(
                pipeline, shuffle, finding("shuffled-predictions", "wrong", place, cause, _COST, cure), True
            )
        elif (parts == {1} or not _FEEDING.search(text)) and ("==" in text or not _COUNTING.search(text)):
            yield from self._note(pipeline, shuffle, None, parts == {1})

    def _note(
        self, pipeline: Examined, shuffle: Stage, found: Finding | None, is_one_sided: bool = False
    ) -> Iterator[Finding]:
        cuts = (each for each in pipeline.stages_after(shuffle) if each.kind in (Kind.TAKE, Kind.SKIP))
        reading = _Reading(
            weakref.ref(shuffle.owner),
            tuple((each.op, each.number("count")) for each in cuts),
            found,
            is_one_sided,
        )
        for other in self._readings:
            is_same_data = other.shuffle() is shuffle.owner and other.cuts == reading.cuts
            # The inputs that a loop has collected are only known to be matched with labels that come alone.
            guesses, others = (reading, other) if found else (other, reading)
            if (
                is_same_data
                and guesses.finding
                and not others.finding
                and others.is_one_sided >= guesses.is_one_sided
            ):
                yield from filter(None, (found, other.finding))
        self._readings = [*self._readings, reading][-_MOST_KEPT:]


def _name_of(shuffle: Stage) -> str:
    return mention(f"{origins.library_call(shuffle.owner) or 'shuffle'}()", line_that_made(shuffle))


def _is_a_peek(pipeline: Examined) -> bool:
    return any(stage.kind is Kind.TAKE and stage.number("count") <= 2 for stage in walk(pipeline.root))


def _statement_at(place: Place) -> str:
    """Return a line with the block under it."""
    first, *later = linecache.getlines(place.file)[place.line - 1 :] or [""]
    starts = tuple(first[: len(first) - len(first.lstrip())] + each for each in " \t")
    return first + "".join(itertools.takewhile(lambda line: line.startswith(starts) or line.isspace(), later))


def _reshuffle(stage: Stage) -> Stage | None:
    if is_reshuffle(stage):
        return stage
    return None if is_cache(stage) else next(filter(None, map(_reshuffle, stage.inputs)), None)


def _rows(value: Any) -> np.ndarray | None:
    """Return the first rows of an array, a list or a table, if it is long enough to have one an example."""
    kind = type(value)
    is_of_pandas = kind.__module__.startswith("pandas") and kind.__name__ in ("Series", "DataFrame", "Index")
    is_plain = kind in (list, np.ndarray) or issubclass(kind, tf.Tensor) or is_of_pandas
    if not (is_plain and len(getattr(value, "shape", [0])) and len(value) >= _LEAST_ROWS):
        return None
    first = value[:_ROWS_COMPARED]
    is_even = kind is not list or all(np.isscalar(each) for each in first)
    return np.asarray(first) if is_even else np.zeros(len(first))


def _tables(partner: Partner) -> list[Any]:
    return [value for value in partner.made_of.values() if _rows(value) is not None]


def _reads_a_dataset(partner: Partner) -> bool:
    return any(issubclass(type(value), tf.data.Dataset) for value in partner.made_of.values())


def _names_any(partner: Partner, attributes: Sequence[str]) -> bool:
    return any(name.rpartition(".")[2] in attributes for name in partner.made_of if "." in name)


def _is_of_each_example(partner: Partner, count: int) -> bool:
    """Return whether the partner has a row for each of so many examples, where -1 or less is any number."""
    # Labels may be cut from a longer list, but what is zipped or subtracted may go by class or by feature.
    lengths = map(len, _tables(partner))
    has_rows = any(each == count or (each > count and partner.is_compared) for each in lengths)
    return partner.is_scored or has_rows or _reads_a_dataset(partner) or _names_any(partner, _LISTS)


def _are_the_same(one: Any, other: Any) -> bool:
    """Return whether two arrays begin with the same rows or classes, which are not all alike."""
    ours, theirs = _rows(one), _rows(other)
    if ours is None or theirs is None or len(one) < len(other) or (ours == ours[0]).all():
        return False
    classes = labels.classes_of(ours := ours[: len(theirs)])
    return np.array_equal(ours, theirs) or (bool(classes) and classes == labels.classes_of(theirs))


def _shuffled_once(pipeline: Examined, caller: FrameType | None) -> Iterator[Finding]:
    """Report predictions in a fixed order that is not that of the array with which they are compared."""
    stages = list(walk(pipeline.root))
    shuffle = next((each for each in stages if isinstance(each, Shuffle)), None)
    if shuffle is None or shuffle.number("buffer_size") == 1:
        return
    sources = (each.owner for each in walk(shuffle) if each.kind is Kind.SLICES)
    columns = [
        each for owner in sources for each in datasets.source_tensors(owner) if each.dtype != tf.variant
    ]
    for partner in partners_of(caller):
        tables = _tables(partner)
        is_stored = len(tables) == 1 and any(_are_the_same(tables[0], each) for each in columns)
        if _names_any(partner, ["file_paths"]) or (is_stored and not _reads_a_dataset(partner)):
            cause = f"predict() reads the examples after {_name_of(shuffle)}, and its results are compared "
            cause += "with a list in their first order"
            yield finding("shuffled-predictions", "wrong", pipeline.place, cause, _COST, _IN_ONE_LOOP)
            return


def shuffled_loader(loader: Any, place: Place | None, caller: FrameType | None) -> Iterator[Finding]:
    """Report `predict` on a flow or a PyDataset that shuffles, where the labels have kept their order."""
    if is_flow(loader):
        partners = partners_of(caller) if loader.shuffle else ()
        if any(_is_of_each_example(e, loader.n) and not _names_any(e, ["index_array"]) for e in partners):
            cause = (
                "predict() reads a flow that shuffles, while its classes and file names stay in their order"
            )
            cure = "Pass `shuffle=False` to this flow."
            yield finding("shuffled-predictions", "wrong", place, cause, _COST, cure)
    elif any(_is_out_of_order(_tables(each), loader) for each in partners_of(caller)):
        cause = "predict() reads a loader that has shuffled its examples, and the labels are in another order"
        cure = "Make the loader for predict() without its shuffle."
        yield finding("shuffled-predictions", "wrong", place, cause, _COST, cure)


def _is_out_of_order(tables: Sequence[Any], loader: Any) -> bool:
    """Return whether the loader reads these labels through shuffled numbers, or holds a shuffled copy."""
    function = script.written(script.attribute(loader, "__getitem__"))
    if len(tables) != 1 or function is None:
        return False
    source, [compared] = script.source_of(function.file), tables
    nodes = [each for each in ast.walk(function.tree) if isinstance(each, ast.expr | ast.stmt)]
    nodes = [each for each in nodes if not script.is_left_out(each, source, function.resolve)]
    used = set(map(script.last_name, nodes))
    held = {name: each for name, each in vars(loader).items() if _rows(each) is not None}
    alike = {name: labels.first_target(each) for name, each in held.items() if len(each) == len(compared)}
    numbers = {name: each for name, each in alike.items() if each.ndim == 1 and each.dtype.kind in "iu"}
    orders = {name for name, each in numbers.items() if np.array_equal(np.sort(each), np.arange(len(each)))}
    equal = {name for name, each in held.items() if name not in orders and _are_the_same(compared, each)}
    if orders:
        shuffled = {name for name in orders & used if (np.diff(numbers[name]) < 0).any()}
        # Labels that are not picked by those numbers have been put in their order already.
        indices, cuts = _made_from(shuffled, nodes), (e for e in nodes if isinstance(e, ast.Subscript))
        picked = {script.last_name(each.value) for each in cuts if indices & _words_in(each.slice)}
        renewal = script.written(script.attribute(loader, "on_epoch_end"))
        steps = (e for e in ast.walk(renewal.tree) if isinstance(e, ast.Assign | ast.Expr)) if renewal else ()
        renewed = {
            word for e in steps for word in _words_in(e.targets[0] if isinstance(e, ast.Assign) else e)
        }
        return bool(equal & picked or (equal and shuffled & renewed and not equal & renewed))
    ours = labels.classes_of(labels.first_target(compared))
    copies = {name: labels.classes_of(each) for name, each in alike.items() if each.size}
    is_new = not equal and len(set(ours)) > 1 and ours not in copies.values()
    return is_new and any(name in used and Counter(each) == Counter(ours) for name, each in copies.items())


def _words_in(node: ast.AST) -> set[str]:
    return set(map(script.last_name, ast.walk(node))) - {"", "self"}


def _made_from(names: set[str], nodes: Sequence[ast.AST]) -> set[str]:
    """Return these names, and those that the nodes assign from them or take from them in a loop."""
    steps = [(each.targets[0], each.value) for each in nodes if isinstance(each, ast.Assign)]
    loops = [loop for each in nodes for loop in getattr(each, "generators", [each])]
    steps += [(each.target, each.iter) for each in loops if isinstance(each, ast.For | ast.comprehension)]
    for target, value in sorted(steps, key=lambda step: step[0].lineno):
        names = names | script.names_in(target, ast.Store) if names & _words_in(value) else names
    return names

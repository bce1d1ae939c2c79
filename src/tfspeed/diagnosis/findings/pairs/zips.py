"""Find inputs that come in another order than their targets."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Filter, Kind, Map, Opaque, Shuffle, Stage, Trait, place_of_op, walk
from tfspeed.compiler.ir.stages import UNKNOWN_LENGTH, label, mapped
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings import labels
from tfspeed.diagnosis.findings.lineage import Lineage, lineages
from tfspeed.diagnosis.findings.pairs.targets import is_a_mask, spatial_kind
from tfspeed.diagnosis.findings.subject import (
    ElementPart,
    Examined,
    finding,
    line_that_made,
    losses_of,
    mention,
)
from tfspeed.experiment.budget import Budget
from tfspeed.internals.data import datasets
from tfspeed.report.entries import Finding

_ROWS_COMPARED, _LEAST_FILES = 100_000, 8
_NUMBERS, _LONGEST_PATH = re.compile("[0-9]{1,30}"), 512
_OF_A_PART = re.compile(r".*(part|fold|shard|batch|split|train|test|val(id\w*)?)[\W_]*\d*$", re.IGNORECASE)
_DROPPING = (Kind.FILTER, Kind.IGNORE_ERRORS)
_OF_OTHERS = "nearly every example gets the target of another"


def misaligned_zip(pipeline: Examined) -> Iterator[Finding]:
    """Report a zip whose branch of inputs comes in another order than its branch of targets."""
    inputs, targets = pipeline.sides
    is_compared = bool(losses_of(pipeline.model))
    if not (is_compared or _look_labelled(inputs, targets)):
        return
    targets = [part for part in targets if _varies(part.lineage)]
    for zipped in (stage for stage in walk(pipeline.root) if stage.kind is Kind.ZIP):
        ours, theirs = (branches_of(zipped, parts) for parts in (inputs, targets))
        if is_doubtful := bool(ours & theirs):
            # A second input of the same form may be a partner that is meant to be picked at random.
            beside = [part for part in inputs if branches_of(zipped, [part]) & theirs]
            others = [part for part in inputs if _forms([part])[0] not in _forms(beside)]
            ours = branches_of(zipped, [part for part in others if is_compared and _varies(part.lineage)])
        for one, other in ((zipped.inputs[a], zipped.inputs[b]) for a in ours for b in theirs):
            orders = _shuffles(one, zipped), _shuffles(other, zipped)
            lengths = {examples_in(one), examples_in(other)} - ({UNKNOWN_LENGTH} if is_compared else set())
            if len(lengths) > 1 or None in orders or (is_doubtful and examples_in(one) < 0):
                continue
            first, second = (order or {} for order in orders)
            is_in_step = list(first) == list(second)
            stage = _out_of_step(one, other) if is_in_step and lengths - {UNKNOWN_LENGTH} else None
            if (is_in_step and stage is None) or not (is_compared or _are_related(pipeline)):
                continue
            if stage is None:
                yield _shuffled_apart(pipeline, zipped, [*first.values(), *second.values()])
            else:
                cause = f"zip() joins the inputs with their targets, but {label(stage)}() "
                cause += "may reorder one side" if isinstance(stage, Map) else "works on one side only"
                cost = "from the first example that it moves or drops, the others get the wrong targets"
                cure = f"Call {label(stage)}() after zip()."
                yield finding("misaligned-zip", "wrong", pipeline.place_of(stage), cause, cost, cure)
            return


def _are_related(pipeline: Examined) -> bool:
    return not all(
        are_unrelated(image, target, pipeline) for image, target in itertools.product(*pipeline.sides)
    )


def _look_labelled(inputs: list[ElementPart], targets: list[ElementPart]) -> bool:
    """Return whether the targets have the form of labels or masks, and the inputs bring none of their own.

    Other sets are zipped without being pairs, as for a CycleGAN, a style or semi-supervised learning.
    """

    def is_label(part: ElementPart) -> bool:
        return part.shape is not None and len(part.shape) <= 1

    def is_mask(part: ElementPart) -> bool:
        return any(spatial_kind(image, part, "") for image in inputs)

    has_labels = any(map(is_label, inputs)) and not all(map(is_label, inputs))
    are_targets = all(is_label(part) or is_mask(part) for part in targets)
    return are_targets and not has_labels and _forms(inputs) != _forms(targets)


def examples_in(branch: Stage) -> int:
    """Return the length of a branch before it is batched, repeated or filtered."""
    while len(branch.inputs) == 1 and (branch.length < 0 or batch_size(branch)):
        if not (isinstance(branch, Map | Filter) or branch.has(Trait.KEEPS_VALUES)):
            break
        branch = branch.source
    return branch.length if branch.length >= 0 else UNKNOWN_LENGTH


def _out_of_step(one: Stage, other: Stage) -> Stage | None:
    """Return a stage that reorders one of two branches of one length, or drops from one alone."""
    for stage in (*walk(one), *walk(other)):
        is_loose = isinstance(stage, Map) and stage.arguments.get("deterministic") == "false"
        if is_loose and stage.number("num_parallel_calls") != 1:
            return stage
    drops = [[each for each in walk(side) if each.kind in _DROPPING] for side in (one, other)]
    is_one_sided = bool(drops[0]) != bool(drops[1]) and examples_in(one) == examples_in(other)
    return next(filter(_may_leave_a_gap, (*drops[0], *drops[1])), None) if is_one_sided else None


def _may_leave_a_gap(stage: Stage) -> bool:
    """Return False for a filter unless it is seen to drop an element, and to keep a later one."""
    if not isinstance(stage, Filter):
        return True
    prober, verdicts = Prober(Budget(60)), mapped(stage.source, stage.function, None)
    chunks = labels.first_chunks(prober, verdicts, 256)
    kept = np.concatenate([[True], *(chunk[0] for chunk in chunks)])
    return not prober.stood_in and bool((kept[1:] > kept[:-1]).any())


def _shuffled_apart(pipeline: Examined, zipped: Stage, shuffles: list[Stage]) -> Finding:
    maker = origins.library_call(shuffles[0].owner)
    is_inside = maker not in ("", "shuffle")
    which = mention(
        f"the shuffle inside {maker}()" if is_inside else "a shuffle", line_that_made(shuffles[0])
    )
    is_shared = len({id(stage.owner) for stage in shuffles}) < len(shuffles)
    how = (
        "is read once for each of them, in another order each time"
        if is_shared
        else "orders them differently"
    )
    return finding(
        "misaligned-zip",
        "wrong",
        pipeline.place_of(zipped),
        f"zip() joins the inputs with their targets, but {which} {how}",
        _OF_OTHERS,
        f"{f'Pass `shuffle=False` to {maker}()' if is_inside else 'Remove the shuffles before zip()'}, "
        "and shuffle the pairs after zip().",
    )


def _forms(parts: list[ElementPart]) -> list[object]:
    return [(part.dtype, part.shape) for part in parts]


def branches_of(zipped: Stage, parts: list[ElementPart]) -> set[int]:
    return {number for part in parts for stage, number in part.lineage.branches if stage is zipped}


def _varies(lineage: Lineage) -> bool:
    """Return whether examples may differ in this value. A label that all share fits any order."""
    for stage, column in lineage.columns:
        if stage.kind is Kind.SLICES and datasets.source_tensors(stage.owner)[column].dtype != tf.variant:
            rows = np.asarray(
                datasets.source_tensors(stage.owner)[column][:: 1 + stage.length // _ROWS_COMPARED]
            )
            if (rows[:1] != rows[:: max(rows.size // _ROWS_COMPARED, 1)]).any():
                return True
        elif stage.kind not in (Kind.TENSOR, Kind.RANDOM):
            return True
    return False


def _shuffles(branch: Stage, zipped: Stage) -> dict[Hashable, Stage] | None:
    """Return the branch's shuffles under keys that are equal where their orders are, if those are known."""
    found: dict[Hashable, Stage] = {}
    uses = [id(stage.owner) for stage in walk(zipped)]
    for stage in walk(branch):
        is_shared = uses.count(id(stage.owner)) > 1
        if isinstance(stage, Opaque) or (is_shared and stage.kind is Kind.CACHE):
            return None
        if not isinstance(stage, Shuffle) or (size := stage.number("buffer_size")) == 1:
            continue
        seeds, anew = (
            (stage.number("seed"), stage.number("seed2")),
            bool(stage.arguments["reshuffle_each_iteration"]),
        )
        if anew and (is_shared or not any(seeds)):
            found[stage] = stage
        else:
            size = stage.length if size < 0 or 0 <= stage.length < size else size
            found[seeds if any(seeds) else id(stage.owner), anew, size, batch_size(stage)] = stage
    return found


def are_unrelated(image: ElementPart, target: ElementPart, pipeline: Examined) -> bool:
    """Return whether the two come from zipped sets that need not be pairs. No loss says that they are."""
    zips = {stage for stage, _ in image.lineage.branches ^ target.lineage.branches}
    lengths = [{examples_in(each.inputs[at]) for at in branches_of(each, [image, target])} for each in zips]
    is_picture = len(target.shape or ()) >= 2 and spatial_kind(image, target, "") == "mask"
    return any(len(each) > 1 for each in lengths) or bool(
        zips and is_picture and not is_a_mask(target, pipeline)
    )


def shuffled_in_a_batch(pipeline: Examined) -> Iterator[Finding]:
    """Report a map that shuffles the inputs of each batch by a draw that the targets do not get."""
    for stage in walk(pipeline.root) if losses_of(pipeline.model) else ():
        if not (isinstance(stage, Map) and batch_size(stage) and len(stage.function.results) == 2):
            continue
        function = stage.function
        first = function.producers.get(function.origin(function.results[0]))
        if first is not None and first.type == "RandomShuffle":
            inputs, targets = lineages(stage)
            if (first.attr("seed"), first.attr("seed2")) not in targets.draws and inputs.columns:
                cause = (
                    "tf.random.shuffle puts the inputs of a batch in an order that their targets do not get"
                )
                cure = "Draw `order = tf.random.shuffle(tf.range(tf.shape(x)[0]))`, and tf.gather both by it."
                yield finding("misaligned-zip", "wrong", place_of_op(first), cause, _OF_OTHERS, cure)


def unmatched_files(pipeline: Examined) -> Iterator[Finding]:
    """Report two lists of files that bear the same numbers in their names, but in two orders."""
    match [[each for part in side for each in part.lineage.columns] for side in pipeline.sides]:
        case [[one], [other]] if one != other and losses_of(pipeline.model):
            ours, theirs = _file_names(*one), _file_names(*other)
        case _:
            return
    zips = (stage for stage in walk(pipeline.root) if stage.kind is Kind.ZIP)
    keys = [[_NUMBERS.findall(os.path.basename(name)) for name in names] for names in (ours, theirs)]
    first, second = ([tuple(map(int, key)) for key in each] for each in keys)
    is_unique = len(set(first)) == len(first) == len(second) >= _LEAST_FILES
    if any(each.has(Trait.SHUFFLES) for zipped in zips for each in walk(zipped)):
        return
    if ours and not theirs and other[0].kind is Kind.SLICES and other[0].length == len(ours):
        yield from _unlike_their_folders(ours, *other, pipeline)
    if not is_unique:
        return
    apart = [at for at, pair in enumerate(zip(first, second, strict=True)) if pair[0] != pair[1]]
    if apart and set(first) == set(second) and os.path.isfile(theirs[0]):
        names = (os.path.basename(each[apart[0]]) for each in (ours, theirs))
        yield finding(
            "misaligned-zip",
            "wrong",
            pipeline.place_of(other[0]),
            "the two lists of files are in different orders, so that {} is paired with {}".format(*names),
            f"{len(apart):,} of the {len(first):,} examples get the target of another",
            "Sort both lists by the numbers in their names: "
            "`paths = sorted(paths, key=lambda p: [*map(int, re.findall('[0-9]+', os.path.basename(p)))])`.",
        )


def _unlike_their_folders(
    paths: list[str], stage: Stage, column: int, pipeline: Examined
) -> Iterator[Finding]:
    """Report labels of which there are just as many as files in each folder, but for other files."""
    given = datasets.source_tensors(stage.owner)[column]
    classes = labels.classes_of(given) if given.dtype != tf.variant else []
    folders = [os.path.dirname(path) for path in paths]
    sizes, counts = sorted(Counter(folders).values()), sorted(Counter(classes).values())
    if sizes != counts or len(sizes) < 2 or sizes[0] < _LEAST_FILES or not os.path.isfile(paths[0]):
        return
    if any(_OF_A_PART.match(os.path.basename(each)) for each in set(folders)):
        return
    cells = Counter(zip(folders, classes, strict=True))
    most = {folder: count for (folder, _), count in reversed(cells.most_common())}
    # Folds or speakers that hold as many of each class as one another are no folders of classes.
    is_by_design = all(np.ptp([cells[folder, each] for folder in most]) <= 1 for each in set(classes))
    if (wrong := len(paths) - sum(most.values())) > len(paths) / 4 and not is_by_design:
        yield finding(
            "misaligned-zip",
            "wrong",
            pipeline.place_of(stage),
            "the labels count the files of each folder, but stand in another order than the list of files",
            f"at least {wrong:,} of the {len(paths):,} files get the label of another folder",
            "Shuffle or sort neither list alone. Shuffle the dataset, which keeps each file with its label.",
        )


def _file_names(stage: Stage, column: int) -> list[str]:
    if stage.kind is not Kind.SLICES or not 0 < stage.length <= _ROWS_COMPARED:
        return []
    names = datasets.source_tensors(stage.owner)[column]
    is_list = names.dtype == tf.string and names.shape.rank == 1 and len(names[0].numpy()) < _LONGEST_PATH
    return list(map(os.fsdecode, names.numpy())) if is_list and b"\0" not in names[0].numpy() else []

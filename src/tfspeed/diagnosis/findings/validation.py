"""Find validation data that is trained on, or that is of another kind than the training data."""

import collections
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.ir import Batch, Kind, Stage, Trait, walk
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings import labels, overlap
from tfspeed.diagnosis.findings.subject import (
    Examined,
    compares_classes,
    compares_numbers,
    finding,
    whole_shuffle,
)
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.internals.data import datasets
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_LEAST_SHARE_MISSING, _LEAST_LABELS = 0.3, 20
_FAR_APART = 20  # times, in the size of the inputs' numbers
_EXAMPLES_MEASURED, _LEAST_SHARE_HELD_OUT = 8, 0.02
_SAME_SEED = 'Give both the same seed, shuffle and validation_split, or load once with `subset="both"`.'
_PERMUTE = "`order = np.random.permutation(len(y)); x, y = x[order], y[order]`."
_SAY_LITTLE = "the validation scores say little about the model"
_SCALE_ALIKE = "Scale both in the same way, or scale inside the model, with keras.layers.Rescaling."


def of_datasets(training: Examined, held_out: Examined) -> Iterator[Finding]:
    files = _files(training.root), _files(held_out.root, may_be_cut=True)
    source = next(stage for stage in walk(held_out.root) if not stage.inputs)
    of_loader = "_dataset_from_" in origins.library_call(source.owner) or _attribute(held_out, "file_paths")
    place = origins.line_asking_for("validation", source.owner) or held_out.place_of(source)
    yield from _overlap(
        *files, place, _SAME_SEED if of_loader else "Take those files out of one of the lists."
    )
    if (
        of_loader
        and files[0]
        and files[0] == files[1]
        and not _share_a_source(training, held_out)
        and _is_a_subset(files[0])
    ):
        cure = 'Load the validation data with `subset="validation"`, and the rest with `subset="training"`.'
        yield overlap.overlapping("the validation files, being the same subset,", place, cure)
    yield from _other_names(_attribute(training, "class_names"), _attribute(held_out, "class_names"), place)
    is_split = any(stage.kind in (Kind.TAKE, Kind.SKIP) for stage in walk(held_out.root))
    if compares_classes(training.model) and (
        (is_split and _share_a_source(training, held_out)) or all(files)
    ):
        ours, theirs = _folders(training), _folders(held_out)
        if not (ours and theirs):  # A folder's name cannot be compared with a label.
            ours, theirs = (labels.labels_of_pairs(each.root, 1)[::2] for each in (training, held_out))
        cure = (
            f"Before splitting them, shuffle the examples once: `{whole_shuffle(source)[:-1]}, seed=1, "
            "reshuffle_each_iteration=False)`."
        )
        cure = (
            'Load once, with `shuffle=True, seed=1, subset="both"`.' if of_loader and not is_split else cure
        )
        # The subsets of a loader come from the same folders.
        is_cut = is_split or (
            bool(of_loader) and _attribute(training, "class_names") == _attribute(held_out, "class_names")
        )
        yield from _other_classes(ours, theirs, place, cure, is_cut)
    if _scalings(training.root) != _scalings(held_out.root):
        place = origins.line_asking_for("validation", held_out.root.owner) or held_out.place_of(held_out.root)
        yield from _other_scale(_first_inputs(training.root), _first_inputs(held_out.root), place)


def of_dataset_and_arrays(training: Examined, held_out: Sequence[Any]) -> Iterator[Finding]:
    if isinstance(held_out[0], np.ndarray) and any(_scalings(training.root)):
        place = origins.line_passing("validation_data", training.place)
        yield from _other_scale(_first_inputs(training.root), held_out[0][:_EXAMPLES_MEASURED], place)


def of_arrays(model: Any, arguments: Mapping[str, Any], place: Place | None) -> Iterator[Finding]:
    x, y, held_out = arguments.get("x"), arguments.get("y"), arguments.get("validation_data")
    share, has_classes = arguments.get("validation_split") or 0, compares_classes(model)
    place = origins.line_passing("validation_", place) if share or held_out is not None else place
    if isinstance(held_out, tuple | list) and len(held_out) >= 2:
        if isinstance(x, np.ndarray) and isinstance(held_out[0], np.ndarray):
            ours, theirs = (each[:: max(len(each) // _EXAMPLES_MEASURED, 1)] for each in (x, held_out[0]))
            yield from _other_scale(ours, theirs, place)
        if has_classes:
            sides = _classes(y), _classes(held_out[1])
            is_cut = _are_views_of_one(x, held_out[0]) or _runs_on(*sides)
            yield from _other_classes(
                *sides, place, f"Shuffle the rows before splitting them: {_PERMUTE}", is_cut
            )
    elif share:
        classes = _classes(y) if has_classes else []
        cut = int(len(classes) * (1 - share))
        cure = f"validation_split takes the last rows, before any shuffling. Shuffle them first: {_PERMUTE}"
        yield from _other_classes(classes[:cut], classes[cut:], place, cure, is_cut=True)
        if compares_numbers(model) and _is_sorted(labels.first_target(y)) and not _may_be_a_curve(x):
            cause = "the rows are sorted by their target, so the validation targets are never trained on"
            yield finding("unlike-validation", "wrong", place, cause, _SAY_LITTLE, cure)


def _are_views_of_one(one: Any, other: Any) -> bool:
    return all(isinstance(each, np.ndarray) for each in (one, other)) and one.base is other.base is not None


def _runs_on(first: Sequence[object], second: Sequence[object]) -> bool:
    """Return whether the first labels are of several classes in turn, and the second go on with the last."""
    runs = sum(1 for _ in itertools.groupby(first))
    return bool(second) and 1 < runs == len(set(first)) and second[0] == first[-1]


def _may_be_a_curve(x: Any) -> bool:
    """Return whether the inputs may run in the order of time, so that their end is held out on purpose."""
    return not (isinstance(x, np.ndarray) and x.size) or _is_sorted(x.flat[:: x.size // len(x)])


def loaded_files(pipeline: Examined) -> Sequence[str]:
    """Return the files that a Keras loader has picked, unless the pipeline leaves some of them out."""
    is_cut = any(
        each.has(Trait.DROPS) or each.kind in (Kind.TAKE, Kind.FILTER) for each in walk(pipeline.root)
    )
    return () if is_cut else _attribute(pipeline, "file_paths")


def read_later(trained: Sequence[str], held_out: Examined) -> Iterator[Finding]:
    """Report a loader's subset that is read after a training, and shares a part of its files with that."""
    theirs = set(loaded_files(held_out))
    ours = set(trained if theirs else ())
    # Another fold of as many files, or all the files, may be read for other reasons than their scores.
    if theirs - ours and len(theirs) < len(ours) * 0.9:
        source = next(stage for stage in walk(held_out.root) if not stage.inputs)
        place = origins.line_asking_for("validation", source.owner) or held_out.place_of(source)
        yield from _overlap(ours, theirs, place, _SAME_SEED)


def of_flows(model: Any, training: Any, held_out: Any, place: Place | None) -> Iterator[Finding]:
    """Compare two flows of ImageDataGenerators."""
    place = origins.line_passing("validation_data", place)
    files = [set(getattr(flow, "filepaths", ())) for flow in (training, held_out)]
    cure = 'Give both generators the same validation_split, and the training flow `subset="training"`.'
    yield from _overlap(files[0], files[1], place, cure)
    names = [list(getattr(flow, "class_indices", ())) for flow in (training, held_out)]
    yield from _other_names(names[0], names[1], place)
    if compares_classes(model):
        classes = (
            _classes(getattr(flow, "classes", getattr(flow, "y", None))) for flow in (training, held_out)
        )
        is_cut = getattr(held_out, "subset", None) == "validation"
        cure = "Shuffle the rows before splitting them. A generator's validation_split does not."
        yield from _other_classes(next(classes), next(classes), place, cure, is_cut)
    ours, theirs = training.image_data_generator, held_out.image_data_generator
    if ours.preprocessing_function is theirs.preprocessing_function is None:
        yield from _other_scale(
            np.array([[255 * (ours.rescale or 1)]]), np.array([[255 * (theirs.rescale or 1)]]), place
        )


def _attribute(pipeline: Examined, name: str) -> Sequence[str]:
    """Return what a Keras loader has noted on the dataset that it returned."""
    return next(
        (getattr(stage.owner, name) or () for stage in walk(pipeline.root) if hasattr(stage.owner, name)), ()
    )


def _folders(pipeline: Examined) -> list[object]:
    """Return the class of each file, if a loader has taken those from the folders and all are read."""
    names = [os.path.basename(os.path.dirname(path)) for path in loaded_files(pipeline)]
    return list(names) if set(names) <= set(_attribute(pipeline, "class_names")) else []


def _is_a_subset(files: set[str]) -> bool:
    """Return whether a loader has left out a good part of the files of one type in a folder."""
    folder, extension = os.path.dirname(first := min(files)), os.path.splitext(first)[1]
    present = [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(extension)]
    return sum(path not in files for path in present) > _LEAST_SHARE_HELD_OUT * len(present)


def _share_a_source(one: Examined, other: Examined) -> bool:
    sources = ({id(stage.owner) for stage in walk(each.root) if not stage.inputs} for each in (one, other))
    return bool(set.intersection(*sources))


def _files(root: Stage, may_be_cut: bool = False) -> set[str]:
    """Return the files of the examples, if each is one example and all of them are read.

    With `may_be_cut`, a part of what a loader has picked at random stands for the whole.
    """
    stages = list(walk(root))
    hands_on_all = Trait.KEEPS_ALL | Trait.ANNOTATES | Trait.MAPS | Trait.IN_MEMORY
    is_picked = may_be_cut and any(hasattr(each.owner, "file_paths") for each in stages)
    kinds = (Kind.ZIP, Kind.UNBATCH, *((Kind.TAKE, Kind.SKIP) if is_picked else ()))
    if not all(each.has(hands_on_all) or isinstance(each, Batch) or each.kind in kinds for each in stages):
        return set()
    lists = (names for stage in stages if not stage.inputs for names in datasets.file_names(stage.owner))
    for names in (names.numpy() for names in lists if names.shape.rank == 1 and len(names)):
        if b"\0" not in names[0] and len(names[0]) < 4096 and os.path.isfile(names[0]):
            return set(map(os.fsdecode, names)) if len(set(names)) == len(names) else set()
    return set()


def _overlap(trained: set[str], held_out: set[str], place: Place | None, cure: str) -> Iterator[Finding]:
    shared = len(trained & held_out)
    # Whoever validates on the very same files means to.
    if trained != held_out and shared > overlap.LEAST_SHARE * len(held_out):
        yield overlap.overlapping(f"{shared:,} of the {len(held_out):,} validation files", place, cure)


def _other_names(ours: Sequence[str], theirs: Sequence[str], place: Place | None) -> Iterator[Finding]:
    for number, name in enumerate(theirs):
        if name in ours and ours.index(name) != number:
            yield finding(
                "unlike-validation",
                "wrong",
                place,
                f"the class {name!r} is number {ours.index(name)} in training, and {number} in validation",
                "right answers are scored as wrong",
                "Give the validation data a folder for every class, even an empty one.",
            )
            return


def _classes(y: Any) -> list[object]:
    return labels.classes_of(labels.first_target(y))


def _is_sorted(rows: np.ndarray) -> bool:
    if len(rows) < _LEAST_LABELS or rows.dtype.kind not in "iuf" or rows.size != len(rows):
        return False
    steps = np.sign(np.diff(rows.ravel().astype(float)))
    return bool(steps.any()) and np.ptp(steps) <= 1


def _share_missing(these: Sequence[object], among: Sequence[object]) -> float:
    """Return the share of `these` whose class is not `among` the others, beyond what chance leaves out."""
    counts = collections.Counter(among)
    # The share of classes that came only once estimates the chance that the next is new (Good and Turing).
    by_chance = list(counts.values()).count(1) / len(among)
    return sum(each not in counts for each in these) / len(these) - 2 * by_chance


def _other_classes(
    ours: Sequence[object], theirs: Sequence[object], place: Place | None, cure: str, is_cut: bool
) -> Iterator[Finding]:
    """Report unlike classes. `is_cut` means that both sides are known to be cut from one sequence."""
    # A side of one class may be picked on purpose, as the normal examples are for anomaly detection.
    if min(len(ours), len(theirs)) < _LEAST_LABELS or not (
        is_cut or min(len(set(ours)), len(set(theirs))) > 1
    ):
        return
    if (share := _share_missing(theirs, ours)) >= _LEAST_SHARE_MISSING:
        cause = f"about {share:.0%} of the validation examples are of classes that are never trained on"
    elif (share := _share_missing(ours, theirs)) >= _LEAST_SHARE_MISSING:
        cause = f"the validation data lacks classes that make up about {share:.0%} of the training data"
    else:
        return
    yield finding("unlike-validation", "wrong", place, cause, _SAY_LITTLE, cure)


def _scalings(root: Stage) -> tuple[bool, bool]:
    """Return whether a map scales by a large number, as for pixels, and whether one by a measured spread."""
    ops = [op for stage in walk(root) for op in stage.all_ops() if op.type in ("Mul", "RealDiv")]
    divided = (op.inputs for op in ops if op.type == "RealDiv")
    standardizes = any((values.shape.rank or 0) > 1 and spread.constant is None for values, spread in divided)
    factors = (value.constant for op in ops for value in op.inputs if value.dtype.is_floating)
    sizes = (float(np.abs(each).max()) for each in factors if each is not None and 0 < each.size <= 4)
    return any(size >= _FAR_APART or 0 < size <= 1 / _FAR_APART for size in sizes), standardizes


def _first_inputs(root: Stage) -> np.ndarray:
    prober = Prober(Budget(policy.deadline(5)))
    elements = prober.sample(labels.with_small_batches(root, _EXAMPLES_MEASURED), 1, 0)
    return np.asarray(
        elements[0][0] if elements and not prober.stood_in and elements[0][0].dtype != tf.variant else []
    )


def _other_scale(ours: np.ndarray, theirs: np.ndarray, place: Place | None) -> Iterator[Finding]:
    if not all(rows.size and rows.ndim >= 2 and rows.dtype.kind in "iuf" for rows in (ours, theirs)):
        return
    one, other = (float(np.median(np.abs(rows.reshape(len(rows), -1)).max(1))) for rows in (ours, theirs))
    if min(one, other) > 0 and max(one, other) / min(one, other) >= _FAR_APART:
        cause = f"the inputs reach about {one:.3g} in training, and {other:.3g} in validation"
        cost = "the model is validated on numbers that it has never seen"
        yield finding("unlike-validation", "wrong", place, cause, cost, _SCALE_ALIKE)

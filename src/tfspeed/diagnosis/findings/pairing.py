"""Find inputs and targets that no longer belong together."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Filter, Kind, Map, Opaque, Shuffle, Stage, Trait, place_of_op, walk
from tfspeed.compiler.ir.stages import UNKNOWN_LENGTH, label
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings import labels
from tfspeed.diagnosis.findings.lineage import Lineage
from tfspeed.diagnosis.findings.subject import (
    ElementPart,
    Examined,
    finding,
    line_that_made,
    losses_of,
    mention,
    name_of_draw,
)
from tfspeed.internals.data import datasets
from tfspeed.internals.keras.keras_models import all_layers
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_POSITIONS = re.compile("box|keypoint|landmark", re.IGNORECASE)
_MOVING_LAYERS = ("RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation", "RandomShear")
_ROWS_COMPARED = 100_000
_DROPPING = (Kind.FILTER, Kind.IGNORE_ERRORS)


def misaligned_zip(pipeline: Examined) -> Iterator[Finding]:
    """Report a zip whose branch of inputs comes in another order than its branch of targets."""
    inputs, targets = pipeline.sides
    is_compared = bool(losses_of(pipeline.model))
    if not (is_compared or _look_labelled(inputs, targets)):
        return
    targets = [part for part in targets if _varies(part.lineage)]
    for zipped in (stage for stage in walk(pipeline.root) if stage.kind is Kind.ZIP):
        ours, theirs = (_branches(zipped, parts) for parts in (inputs, targets))
        if ours & theirs:
            continue
        for one, other in ((zipped.inputs[a], zipped.inputs[b]) for a in ours for b in theirs):
            orders = _shuffles(one, zipped), _shuffles(other, zipped)
            lengths = {_examples_in(one), _examples_in(other)} - ({UNKNOWN_LENGTH} if is_compared else set())
            if len(lengths) > 1 or None in orders:
                continue
            first, second = (order or {} for order in orders)
            if list(first) != list(second):
                yield _shuffled_apart(pipeline, zipped, [*first.values(), *second.values()])
                return
            if lengths - {UNKNOWN_LENGTH} and (stage := _out_of_step(one, other)) is not None:
                cause = f"zip() joins the inputs with their targets, but {label(stage)}() "
                cause += "may reorder one side" if isinstance(stage, Map) else "drops from one side only"
                cost, cure = "examples get the targets of others", f"Call {label(stage)}() after zip()."
                yield finding("misaligned-zip", "wrong", pipeline.place_of(stage), cause, cost, cure)
                return


def _look_labelled(inputs: list[ElementPart], targets: list[ElementPart]) -> bool:
    """Return whether the targets have the form of labels or masks, and the inputs bring none of their own.

    Other sets are zipped without being pairs, as for a CycleGAN, a style or semi-supervised learning.
    """

    def is_label(part: ElementPart) -> bool:
        return part.shape is not None and len(part.shape) <= 1

    def is_mask(part: ElementPart) -> bool:
        return any(_spatial_kind(image, part, "") for image in inputs)

    has_labels = any(map(is_label, inputs)) and not all(map(is_label, inputs))
    are_targets = all(is_label(part) or is_mask(part) for part in targets)
    return are_targets and not has_labels and _forms(inputs) != _forms(targets)


def _examples_in(branch: Stage) -> int:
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
    is_one_sided = bool(drops[0]) != bool(drops[1]) and _examples_in(one) == _examples_in(other)
    return [*drops[0], *drops[1]][0] if is_one_sided else None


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
        "nearly every example gets the target of another",
        f"{f'Pass shuffle=False to {maker}()' if is_inside else 'Remove the shuffles before zip()'}, "
        "and shuffle the pairs after zip().",
    )


def _forms(parts: list[ElementPart]) -> list[object]:
    return [(part.dtype, part.shape) for part in parts]


def _branches(zipped: Stage, parts: list[ElementPart]) -> set[int]:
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


def unpaired_augmentation(pipeline: Examined) -> Iterator[Finding]:
    """Report a random flip, crop or turn that an image gets and its mask or boxes do not, or the reverse."""
    inputs, targets = pipeline.sides
    losses = losses_of(pipeline.model)
    for target in targets:
        kinds = [(image, kind) for image in inputs if (kind := _spatial_kind(image, target, losses))]
        found = [_moved_apart(image, target, kind, pipeline) for image, kind in kinds]
        # Of several images, one may be a reference that the target says nothing about.
        if not (found and all(found)) or (not losses and _are_unrelated(kinds[0][0], target)):
            continue
        if target.shape != (4,) or _is_one_box(target, pipeline):
            yield from filter(None, found[:1])
            return


def _moved_apart(image: ElementPart, target: ElementPart, kind: str, pipeline: Examined) -> Finding | None:
    if not all(part.lineage.is_known and part.lineage.columns for part in (image, target)):
        return None
    for moved, still, names in ((image, target, ("image", kind)), (target, image, (kind, "image"))):
        apart = (each.op for each in moved.lineage.displacements if not each.draws & still.lineage.draws)
        if (op := min(apart, key=lambda op: getattr(place_of_op(op), "line", 0), default=None)) is not None:
            return finding(
                "unpaired-augmentation",
                "wrong",
                place_of_op(op) or pipeline.place,
                f"{name_of_draw(op, 'a random flip or crop')} moves the {names[0]} by a draw that is not "
                f"applied to the {names[1]}",
                f"the {kind} no longer shows where things are in the image",
                "Draw once, and apply that draw to both. An image and its mask can also be joined with "
                "tf.concat([image, mask], -1), changed together, and split again.",
            )
    return None


def _are_unrelated(image: ElementPart, target: ElementPart) -> bool:
    """Return whether the two come from zipped sets of different lengths."""
    zips = {stage for stage, _ in image.lineage.branches}
    return any(
        len({_examples_in(zipped.inputs[number]) for number in _branches(zipped, [image, target])}) > 1
        for zipped in zips
    )


def _is_one_box(target: ElementPart, pipeline: Examined) -> bool:
    """Return whether four numbers are named as a box, or are its corners: the first two are the lesser."""
    if _POSITIONS.search(target.name):
        return True
    rows = np.reshape(labels.rows_of_pairs(pipeline.root, 1), (-1, 4))
    first, last = rows[:, :2], rows[:, 2:]
    # Boxes lie here and there, while four measurements may each have a range of their own.
    return len(rows) > 0 and bool((first < last).all() and (first.max(0) > last.min(0)).all())


def _spatial_kind(image: ElementPart, target: ElementPart, losses: str) -> str | None:
    """Return what the target is, if it says where things are in the image."""
    if image.shape is None or target.shape is None or len(image.shape) != 3:
        return None
    if len(target.shape) <= 2 and re.search(r"(?<!sparse_)(?<!sparse)categorical", losses):
        return "box" if "box" in target.name else None  # The rows are one-hot.
    are_points = target.shape[-1:] == (4,) or target.shape[1:] == (2,)
    if _POSITIONS.search(target.name) or (are_points and len(target.shape) <= 2 and target.dtype.is_floating):
        return None if "classes" in target.name or not target.shape else "box"
    if len(target.shape) not in (2, 3) or not _have_one_outline(image.shape[:2], target.shape[:2]):
        return None
    if target.shape[2:] != image.shape[2:] or target.dtype != image.dtype:
        return "mask"
    # Without a loss that compares them, two pictures are views that are meant to differ.
    return "target" if losses else None


def _have_one_outline(one: tuple[int | None, ...], other: tuple[int | None, ...]) -> bool:
    (a, b), (c, d) = one, other
    if not (a and b and c and d):
        return one == other
    return a * d == b * c and (a % c == 0 or c % a == 0)


def unpaired_layer(model: Any, place: Place | None) -> Iterator[Finding]:
    """Report a layer that moves the images inside a model whose output is a mask."""
    shapes = [tuple(each[0].shape) for name in ("inputs", "outputs") if (each := getattr(model, name, None))]
    if len(shapes) < 2 or len(shapes[0]) != 4 or len(shapes[1]) != 4 or not losses_of(model):
        return
    layer = next((each for each in all_layers(model) if type(each).__name__ in _MOVING_LAYERS), None)
    if layer is not None and _have_one_outline(shapes[0][1:3], shapes[1][1:3]):
        yield finding(
            "unpaired-augmentation",
            "wrong",
            place,
            f"the model's {type(layer).__name__} layer moves each image, and the model never sees the target",
            "the target no longer shows where things are in the image",
            "Take the layer out of the model, and apply one draw to the image and its target in a map.",
        )

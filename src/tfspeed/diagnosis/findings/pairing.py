"""Find inputs and targets that no longer belong together, and class masks that a resize has blurred."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Kind, Map, Op, Opaque, Shuffle, Stage, place_of_op, walk
from tfspeed.compiler.ir.stages import ENDLESS
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings.lineage import Lineage
from tfspeed.diagnosis.findings.sources import sides_before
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


def misaligned_zip(pipeline: Examined) -> Iterator[Finding]:
    """Report a zip whose branch of inputs comes in another order than its branch of targets."""
    inputs, targets = pipeline.sides
    # Two shuffled sets of the same form are the unpaired pictures of a CycleGAN, or views to be mixed.
    if not (losses_of(pipeline.model) or _forms(inputs) != _forms(targets)):
        return
    targets = [part for part in targets if _varies(part.lineage)]
    for zipped in (stage for stage in walk(pipeline.root) if stage.kind is Kind.ZIP):
        ours, theirs = (_branches(zipped, parts) for parts in (inputs, targets))
        if ours & theirs:
            continue
        for one, other in ((zipped.inputs[a], zipped.inputs[b]) for a in ours for b in theirs):
            orders = _shuffles(one, zipped), _shuffles(other, zipped)
            if one.length != other.length or one.length == ENDLESS or None in orders:
                continue
            first, second = (order or {} for order in orders)
            if list(first) != list(second):
                yield _shuffled_apart(pipeline, zipped, [*first.values(), *second.values()])
                return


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
    for image, target in ((one, other) for one in inputs for other in targets):
        kind = _spatial_kind(image, target, bool(losses_of(pipeline.model)))
        if kind is None or not all(
            part.lineage.is_known and part.lineage.columns for part in (image, target)
        ):
            continue
        for moved, still, names in ((image, target, ("image", kind)), (target, image, (kind, "image"))):
            apart = (each.op for each in moved.lineage.displacements if not each.draws & still.lineage.draws)
            if (
                op := min(apart, key=lambda op: getattr(place_of_op(op), "line", 0), default=None)
            ) is not None:
                yield finding(
                    "unpaired-augmentation",
                    "wrong",
                    place_of_op(op) or pipeline.place,
                    f"{name_of_draw(op, 'a random flip or crop')} moves the {names[0]} by a draw that is not "
                    f"applied to the {names[1]}",
                    f"the {kind} no longer shows where things are in the image",
                    "Draw once, and apply that draw to both. An image and its mask can also be joined with "
                    "tf.concat([image, mask], -1), changed together, and split again.",
                )
                return


def _spatial_kind(image: ElementPart, target: ElementPart, is_compared: bool) -> str | None:
    """Return what the target is, if it says where things are in the image."""
    if image.shape is None or target.shape is None or len(image.shape) != 3:
        return None
    is_list_of_boxes = len(target.shape) == 2 and target.shape[1] == 4 and target.dtype.is_floating
    if _POSITIONS.search(target.name) or is_list_of_boxes:
        return "box"
    if len(target.shape) not in (2, 3) or not _have_one_outline(image.shape[:2], target.shape[:2]):
        return None
    if target.shape[2:] != image.shape[2:] or target.dtype != image.dtype:
        return "mask"
    # Without a loss that compares them, two pictures are views that are meant to differ.
    return "target" if is_compared else None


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


def interpolated_labels(pipeline: Examined) -> Iterator[Finding]:
    _, targets = pipeline.sides
    losses = losses_of(pipeline.model)
    for target in targets:
        is_mask = target.shape is not None and len(target.shape) >= 2 and target.shape[2:] in ((), (1,))
        holds_classes = "sparse" in losses if losses else target.dtype.is_integer
        blends = target.lineage.blended_by
        if not ((is_mask and holds_classes) or target.lineage.is_one_hot):
            continue
        if (op := next((op for op in blends if _changes_pixels(op, pipeline)), None)) is not None:
            yield finding(
                "interpolated-labels",
                "wrong",
                place_of_op(op) or pipeline.place,
                "a mask of class numbers is resized or turned with interpolation",
                "at every edge between two classes, pixels get a number in between, which is another class "
                "or none",
                'For the mask, pass method="nearest" to tf.image, or interpolation="nearest" to Keras.',
            )


def _changes_pixels(op: Op, pipeline: Examined) -> bool:
    """Return False for a resize to the size that the masks already have."""
    if not op.type.startswith("Resize") or (size := op.inputs[1].constant) is None:
        return True
    stages = (stage for stage in walk(pipeline.root) if isinstance(stage, Map) and op in stage.function.ops)
    stage = next(stages, None)
    sides = stage and sides_before(op, stage)
    return bool(sides) and sides != tuple(size)

"""Find a flip, crop or turn that an image gets and its mask or boxes do not."""

from collections.abc import Iterator
from typing import Any

from tfspeed.diagnosis.findings import labels, python_moves, script
from tfspeed.diagnosis.findings.lineage import MOVING_LAYERS, Displacement, Lineage
from tfspeed.diagnosis.findings.pairs.targets import POSITIONS, are_corners, have_one_outline, spatial_kind
from tfspeed.diagnosis.findings.pairs.zips import are_unrelated
from tfspeed.diagnosis.findings.subject import (
    ElementPart,
    Examined,
    finding,
    losses_of,
    name_of_draw,
)
from tfspeed.internals.keras.keras_models import all_layers
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_IN_PYTHON = "a random flip or crop"
_TOGETHER = (
    "Draw once, and apply that draw to both. Or change them together, as "
    "`both = tf.concat([image, tf.cast(mask, image.dtype)], -1)`, and split them again."
)


def unpaired_augmentation(pipeline: Examined) -> Iterator[Finding]:
    """Report a random flip, crop or turn that an image gets and its mask or boxes do not, or the reverse."""
    inputs, targets = pipeline.sides
    losses = losses_of(pipeline.model)
    for target in targets:
        kinds = [(image, kind) for image in inputs if (kind := spatial_kind(image, target, losses))]
        found = [_moved_apart(image, target, kind, pipeline) for image, kind in kinds]
        # Of several images, one may be a reference that the target says nothing about.
        if not (found and all(found)) or (not losses and are_unrelated(kinds[0][0], target, pipeline)):
            continue
        if target.shape != (4,) or _is_one_box(target, pipeline):
            yield from filter(None, found[:1])
            return


def _moved_apart(image: ElementPart, target: ElementPart, kind: str, pipeline: Examined) -> Finding | None:
    if not all(part.lineage.is_known and part.lineage.columns for part in (image, target)):
        return None
    for moved, still, names in ((image, target, ("image", kind)), (target, image, (kind, "image"))):
        apart = (each for each in moved.lineage.displacements if _lacks(still.lineage, each, kind))
        if (first := min(apart, key=lambda each: getattr(each.place, "line", 0), default=None)) is not None:
            name = _IN_PYTHON if first.written_at else name_of_draw(first.op, _IN_PYTHON)
            return _unpaired(first.place or pipeline.place, name, names, bool(first.written_at))
    return None


def _unpaired(place: Place | None, what: str, names: tuple[str, str], in_python: bool) -> Finding:
    kind = names[names[0] == "image"]
    cause = f"{what} moves the {names[0]}, and the {names[1]} does not get the same move"
    cure = f"Draw once, and move the {kind} and the image by that draw." if kind == "box" or in_python else ""
    cost = f"the {kind} no longer shows where things are in the image"
    return finding("unpaired-augmentation", "wrong", place, cause, cost, cure or _TOGETHER)


def unpaired_loader(model: Any, loader: Any) -> Iterator[Finding]:
    """Report a generator or a PyDataset that moves the images alone, for a model whose output is a mask."""
    if not (losses_of(model) and _gives_masks(model)):
        return
    function = script.written(script.attribute(loader, "__getitem__")) or script.written(loader)
    match python_moves.results_of(function):
        case [images, masks, *_] if masks.is_data:
            for moved, still, names in (
                (images, masks, ("image", "mask")),
                (masks, images, ("mask", "image")),
            ):
                places = [each.place for each in moved.moves if not each.draws & still.draws]
                if places:
                    yield _unpaired(min(places, key=lambda each: each.line), _IN_PYTHON, names, True)
                    return


def _shapes_of(model: Any) -> list[tuple[int | None, ...]]:
    """Return the shapes of the model's first input and its first output, if it has been built on inputs."""
    return [tuple(each[0].shape) for name in ("inputs", "outputs") if (each := getattr(model, name, None))]


def _gives_masks(model: Any) -> bool:
    shapes = _shapes_of(model)
    if [*map(len, shapes)] != [4, 4] or shapes[1][1:3] == (1, 1):  # A single pixel is a class.
        return False
    return have_one_outline(shapes[0][1:3], shapes[1][1:3])


def _lacks(lineage: Lineage, moved: Displacement, kind: str) -> bool:
    """Return whether a value does not get the draw of a move, or gets only flips of other axes by it."""
    if not moved.draws & lineage.draws:
        return True
    flips = [each.axes for each in lineage.displacements if each.draws & moved.draws]
    are_comparable = moved.axes and flips and all(axes and axes[0] == moved.axes[0] for axes in flips)
    return kind != "box" and bool(are_comparable) and moved.axes not in flips


def _is_one_box(target: ElementPart, pipeline: Examined) -> bool:
    """Return whether four numbers are named as a box, or are its corners."""
    return bool(POSITIONS.search(target.name)) or are_corners(labels.rows_of_pairs(pipeline.root, 1))


def unpaired_layer(model: Any, y: Any, place: Place | None) -> Iterator[Finding]:
    """Report a layer that moves the images inside a model whose output is a mask, or whose `y` is boxes."""
    shapes = _shapes_of(model)
    if len(shapes) < 2 or len(shapes[0]) != 4 or not losses_of(model):
        return
    layer = next((each for each in all_layers(model) if type(each).__name__ in MOVING_LAYERS), None)
    if layer is not None and (_gives_masks(model) or are_corners(labels.first_target(y))):
        yield finding(
            "unpaired-augmentation",
            "wrong",
            place,
            f"the model's {type(layer).__name__} layer moves each image, and the model never sees the target",
            "the target no longer shows where things are in the image",
            "Take the layer out of the model, and apply one draw to the image and its target in a map.",
        )

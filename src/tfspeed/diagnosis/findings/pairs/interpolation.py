"""Find masks of class numbers that a resize or a turn has blurred."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfspeed.compiler.ir import Kind, Map, Op, place_of_op, walk
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings.sources import pictures_before, sides_before
from tfspeed.diagnosis.findings.subject import Examined, compares_numbers, finding, losses_of
from tfspeed.internals.data import datasets
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_MOST_CLASSES, _LEAST_PIXELS_OF_A_CLASS = 32, 4  # in one mask
_MASKS_SEEN, _ROUNDING, _SIDE_OF_A_BOX = 4, 1e-3, 4


def interpolated_labels(pipeline: Examined) -> Iterator[Finding]:
    inputs, targets = pipeline.sides
    losses = losses_of(pipeline.model)
    # A picture that is its own target, as for an autoencoder, has no classes.
    copies = (
        {part.lineage for part in inputs if len(part.lineage.columns) == 1 and part.shape == targets[0].shape}
        if targets
        else ()
    )
    for target in (each for each in targets if each.lineage not in copies):
        is_mask = target.shape is not None and len(target.shape) >= 2 and target.shape[2:] in ((), (1,))
        is_sure = target.lineage.is_one_hot or (is_mask and "sparse" in losses)
        if not (is_sure or (is_mask and "binary" not in losses and not compares_numbers(pipeline.model))):
            continue
        for op in target.lineage.blended_by:
            maps = (each for each in walk(pipeline.root) if isinstance(each, Map) and op in each.function.ops)
            if (stage := next(maps, None)) is None:
                is_wrong = is_sure and not op.type.startswith("Resize")
            else:
                is_wrong = _changes_pixels(op, stage) and _mixes_classes(op, stage, is_sure)
            if is_wrong:
                # A helper may only have handed the method's name on.
                method = op.type.removeprefix("Resize").lower()
                yield finding(
                    "interpolated-labels",
                    "wrong",
                    origins.line_quoting(method, list(op.traceback or ()))
                    or place_of_op(op)
                    or pipeline.place,
                    "a mask of class numbers is resized or turned with interpolation",
                    "at every edge between two classes, pixels get a number in between, which is another "
                    "class or none",
                    'For the mask, pass `method="nearest"` to tf.image, or '
                    '`interpolation="nearest"` to Keras.',
                )
                break


def fractional_masks(model: Any, masks: Any, place: Place | None) -> Iterator[Finding]:
    """Report masks that hold fractions although the loss reads them as class numbers."""
    is_mask = (
        isinstance(masks, np.ndarray) and masks.ndim in (3, 4) and min(masks.shape[1:3]) > _SIDE_OF_A_BOX
    )
    if not (is_mask and masks.dtype.kind == "f" and re.fullmatch(r"sparse\w+", losses_of(model))):
        return
    some = masks[:: max(len(masks) // _MASKS_SEEN, 1)]
    fractions = some[np.abs(some - np.round(some)) > _ROUNDING]
    if fractions.size:
        yield finding(
            "interpolated-labels",
            "wrong",
            place,
            f"the masks hold fractions such as {fractions[0]:.3g}, and the loss reads them as class numbers",
            f"{fractions.size / some.size:.1%} of the pixels are of no class, and count as the one below",
            'Resize and turn masks with the nearest pixel (`method="nearest"` in tf.image, Image.NEAREST, '
            "cv2.INTER_NEAREST, or order=0 in SciPy), and do not rescale them.",
        )


def stored_fractions(pipeline: Examined) -> Iterator[Finding]:
    """Apply `fractional_masks` to arrays that a pipeline hands on without computing with them."""
    for target in pipeline.sides[1]:
        for stage, column in target.lineage.columns if not target.lineage.formula else ():
            if stage.kind is Kind.SLICES and target.dtype.is_floating and len(target.shape or ()) > 1:
                masks = datasets.source_tensors(stage.owner)[column][:_MASKS_SEEN]
                yield from fractional_masks(pipeline.model, np.asarray(masks), pipeline.place_of(stage))


def hold_classes(masks: Sequence[np.ndarray]) -> bool:
    """Return whether each picture holds so few distinct numbers that they may stand for classes."""
    most = min(_MOST_CLASSES, min(mask.size for mask in masks) // _LEAST_PIXELS_OF_A_CLASS)
    return all(len(np.unique(mask)) <= most for mask in masks)


def _changes_pixels(op: Op, stage: Map) -> bool:
    """Return False for a resize to the size that the masks already have."""
    if not op.type.startswith("Resize") or (size := op.inputs[1].constant) is None:
        return True
    sides = sides_before(op, stage)
    return bool(sides) and sides != tuple(size)


def _mixes_classes(op: Op, stage: Map, is_sure: bool) -> bool:
    """Return whether the op's pictures hold classes, with a number between two of them that stays.

    `is_sure` means that their use shows them to be classes.
    """
    rounds = any(each.type == "Round" for each in stage.function.ops)
    if is_sure and not rounds:
        return True
    masks = [mask for batch in pictures_before(op, stage) for mask in batch[..., -1]]
    if not masks:
        return is_sure
    numbers = [np.unique(mask) for mask in masks]
    are_classes = hold_classes(masks) and all((each == np.round(each)).all() for each in numbers)
    everywhere = np.unique(np.concatenate(numbers))
    # Between 0 and 1 there is no other class, and 0 and 255 may be scaled to a soft mask.
    return bool(np.ptp(everywhere) > 1) if is_sure else are_classes and len(everywhere) > 2

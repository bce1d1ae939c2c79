"""Find flows of ImageDataGenerators whose images and masks come apart."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfspeed.diagnosis.findings.pairs.targets import are_corners
from tfspeed.diagnosis.findings.subject import finding
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_MOVES = ("horizontal_flip", "vertical_flip", "rotation_range", "width_shift_range", "height_shift_range")
_CURE = "Make one flow for the images and one for the masks, give both the same seed, and zip them."


def is_flow(value: object) -> bool:
    return inspect.getattr_static(value, "image_data_generator", None) is not None


def _moves(flow: Any) -> bool:
    maker = flow.image_data_generator
    zooms = list(getattr(maker, "zoom_range", (1, 1))) != [1, 1]
    return zooms or any(np.any(getattr(maker, name, 0)) for name in _MOVES)


def _ranges(flow: Any) -> list[object]:
    names = (*_MOVES, "zoom_range", "shear_range")
    return [np.ravel(getattr(flow.image_data_generator, name, 0)).tolist() for name in names]


def _zipped(value: Any) -> list[Any]:
    return [each for each in value.__reduce__()[1] if is_flow(each)] if type(value) is zip else []


def _has_no_labels(flow: Any) -> bool:
    return getattr(flow, "class_mode", getattr(flow, "y", None)) is None


def unpaired_flows(x: Any, place: Place | None) -> Iterator[Finding]:
    """Report a flow that moves images and not their masks, or a generator of two flows that draw apart."""
    if is_flow(x):
        masks: Any = getattr(x, "y", None)
        if getattr(masks, "ndim", 0) >= 3 and masks.shape[1:3] == x.x.shape[1:3] and _moves(x):
            cause = "the flow flips or moves each image, and hands on its mask as it is"
            cost = "the mask no longer shows where things are in the image"
            yield finding("unpaired-augmentation", "wrong", place, cause, cost, _CURE)
        elif are_corners(masks) and _moves(x):
            cause = "the flow flips or moves each image, and hands on its box as it is"
            cost = "the box no longer shows where things are in the image"
            cure = "Take the flips, turns, zooms and shifts out of this ImageDataGenerator."
            yield finding("unpaired-augmentation", "wrong", place, cause, cost, cure)
        return
    held = [x]
    if inspect.isgenerator(x) and x.gi_frame is not None and is_users(x.gi_code.co_filename):
        held = [*x.gi_frame.f_locals.values(), *map(x.gi_frame.f_globals.get, x.gi_code.co_names)]
        place = Place(x.gi_code.co_filename, x.gi_code.co_firstlineno)
    flows = {id(flow): flow for each in held for flow in ([each] if is_flow(each) else _zipped(each))}
    match list(flows.values()):
        case [one, other] if one.n == other.n and _has_no_labels(one) and _has_no_labels(other):
            is_random = any(flow.shuffle or _moves(flow) for flow in (one, other))
            ours, theirs = ((flow.seed, flow.shuffle, _ranges(flow)) for flow in (one, other))
            if is_random and (one.seed is None or ours != theirs):
                cause = "the flows of the images and of their targets do not shuffle and draw alike"
                cost = "an image gets the target of another, or one that is moved otherwise"
                cure = (
                    "Give both flows the same seed, such as `seed=1`, and the same shuffle, flips and shifts."
                )
                yield finding("misaligned-zip", "wrong", place, cause, cost, cure)

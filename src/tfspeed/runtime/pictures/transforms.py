"""Apply the transforms that an ImageDataGenerator has drawn: the resampling by us, and the rest by Keras."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfspeed.internals.keras.image_flows import ImageModule
from tfspeed.runtime.pictures import affine
from tfspeed.runtime.pictures.affine import Resampling
from tfspeed.runtime.pictures.threads import in_threads

Drawn = Mapping[str, Any]  # what `get_random_transform` returns
_STILL = {"theta": 0, "tx": 0, "ty": 0, "shear": 0, "zx": 1, "zy": 1}
# Whole pixels, halves, a hair before the edge, and places that lie several pictures away.
_PROBES = (
    {"theta": 27.3},
    {"theta": -131.9, "tx": 2.7, "ty": -4.1, "shear": 11.2, "zx": 0.83, "zy": 1.21},
    {"theta": 8.1, "zx": 7.3, "zy": 6.1},
    {"theta": 90.0},
    {"theta": 180.0},
    {"tx": -3, "ty": 2},
    {"tx": -44, "ty": 36},
    {"tx": 0.5, "ty": -1.5},
    {"zx": 2.0, "zy": 3.0},
)


def transformed(
    module: ImageModule, generator: Any, pictures: Sequence[np.ndarray], drawn: Sequence[Drawn], threads: int
) -> list[np.ndarray | None]:
    """Return what `apply_transform` gives for each picture, or None for one on which that raises."""
    how, channel_axis = _resampling_of(module, generator), generator.channel_axis - 1
    planes = [picture if channel_axis == 0 else picture.transpose(2, 0, 1) for picture in pictures]
    matrices = [affine.matrix_of(each, *one.shape[1:]) for one, each in zip(planes, drawn, strict=True)]

    def finished(numbers: range) -> list[np.ndarray | None]:
        ours = {n: m for n in numbers if (m := matrices[n]) is not None and affine.can_resample(planes[n], m)}
        moved = {n: pictures[n] for n in numbers if matrices[n] is None}
        if how is not None and ours:
            with np.errstate(all="ignore"):
                results = affine.resampled([planes[n] for n in ours], np.array([*ours.values()]), how)
            moved.update(
                zip(ours, results if channel_axis == 0 else results.transpose(0, 2, 3, 1), strict=True)
            )
        return [
            or_none(module.transform_moved, generator, moved[n], drawn[n])
            if n in moved
            else or_none(generator.apply_transform, pictures[n], drawn[n])
            for n in numbers
        ]

    size = max(affine.PIXELS_AT_ONCE // max(planes[0].shape[1] * planes[0].shape[2], 1), 1)
    groups = [range(len(planes))[start : start + size] for start in range(0, len(planes), size)]
    is_work = any(m is not None for m in matrices) or drawn[0]["brightness"] is not None
    return list(itertools.chain.from_iterable(in_threads(finished, groups, threads if is_work else 1)))


def or_none(keras_function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray | None:
    with contextlib.suppress(Exception):  # The error is the script's, and is raised again in its turn.
        return keras_function(*arguments)
    return None


def _resampling_of(module: ImageModule, generator: Any) -> Resampling | None:
    mode, order, filler = generator.fill_mode, generator.interpolation_order, generator.cval
    is_known = type(mode) is str and mode in affine.MODES and type(order) is int and order in affine.ORDERS
    if not (is_known and isinstance(filler, int | float | np.floating | np.integer)):
        return None
    found = _as_in_scipy(module, mode, order)
    return None if found is None else replace(found, filler=float(filler))


@functools.cache
def _as_in_scipy(module: ImageModule, mode: str, order: int) -> Resampling | None:
    """Return the arithmetic that gives the installed Keras's and SciPy's results, if any does.

    They are compared in float64, where one operation in another order shows in most pixels.
    """
    picture = np.random.default_rng(0).normal(size=(2, 11, 9))
    probes = [{**_STILL, **probe} for probe in _PROBES]
    expected = [or_none(module.resampled, picture, probe, mode, order, 0.25) for probe in probes]
    if any(each is None for each in expected):
        return None
    matrices = np.array([affine.matrix_of(probe, *picture.shape[1:]) for probe in probes])
    for shifts_first, clamps_places in itertools.product((True, False), (False, True)):
        how = Resampling(mode, order, 0.25, shifts_first, clamps_places)
        # Picking pixels hides most of a place's rounding, so the interpolation of the same mode must tell.
        blending = how if order else _as_in_scipy(module, mode, 1)
        results = affine.resampled([picture] * len(probes), matrices, how)
        if blending == replace(how, order=1) and results.tobytes() == np.array(expected).tobytes():
            return how
    return None

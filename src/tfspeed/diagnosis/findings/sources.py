"""Find data that is stored in a form that is slow to read."""

import contextlib
import functools
import itertools
import math
import os
import shlex
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import batch_size, own_effect
from tfspeed.compiler.ir import Function, Kind, Op, Value, edit, place_of_op
from tfspeed.compiler.ir.effects import OBSERVABLE, Effect, function_effect
from tfspeed.compiler.ir.stages import Map, Stage, mapped, walk
from tfspeed.diagnosis.findings.subject import Examined, finding
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch, seconds_of
from tfspeed.internals.data import datasets
from tfspeed.place import Place
from tfspeed.report import units
from tfspeed.report.entries import Finding

_MANY_FILES, _SMALL_FILE, _FILES_TO_LOOK_AT = 1000, 250_000, 32
_FAR_LARGER = 4  # in pixels
_PICTURES = (".jpg", ".jpeg", ".png", ".bmp")
_MAKE_PICTURES = ("AudioSpectrogram", "Mfcc", "DecodeWav", "MatMul", "BatchMatMulV2", "Conv2D")
_FILE_READERS = ("ReadFile", Kind.TFRECORDS.op, Kind.TFRECORDS_V1.op, Kind.LINES.op)


def float64_data(inputs: Any, place: Place | None) -> Iterator[Finding]:
    """Report float64 among a model's inputs, which are arrays or the specs of a dataset."""
    wide = [part for part in keras.tree.flatten(inputs) if "float64" in str(getattr(part, "dtype", ""))]
    if wide and keras.config.floatx() != "float64":
        held = sum(getattr(part, "nbytes", 0) for part in wide)
        yield finding(
            "float64-data",
            "slow",
            place,
            "the inputs are float64, and the model casts them to float32",
            f"they take {units.size(held)} where half would do" if held else "twice the bytes are moved",
            'Convert them when they are made: `x.astype("float32") / 255` keeps NumPy from widening them.',
        )


def float64_elements(pipeline: Examined) -> Iterator[Finding]:
    spec = pipeline.root.spec
    if pipeline.trains:
        yield from float64_data(spec[0] if isinstance(spec, tuple) else spec, pipeline.place)


def _read_each_epoch(pipeline: Examined) -> Iterator[Stage]:
    for stage in barriers.segment(pipeline.root) if pipeline.trains else ():
        if not any(map(barriers.cannot_probe, walk(stage))):
            yield stage


def small_files(pipeline: Examined) -> Iterator[Finding]:
    for stage in _read_each_epoch(pipeline):
        ops = (op for function in stage.functions.values() for op in function.all_ops())
        if (reader := next((op for op in ops if op.type in _FILE_READERS), None)) is None:
            continue
        sources = (source.owner for source in walk(stage) if not source.inputs)
        lists = (names for source in sources for names in datasets.file_names(source))
        for names in (tf.reshape(names, [-1]) for names in lists):
            some = names[:: max(len(names) // _FILES_TO_LOOK_AT, 1)].numpy()
            if len(names) >= _MANY_FILES and (size := _mean_size(some)) is not None and size < _SMALL_FILE:
                seconds = seconds_of(functools.partial(_open_each, some)) * len(names) / len(some)
                yield finding(
                    "small-files",
                    "slow",
                    place_of_op(reader) or pipeline.place_of(stage),
                    f"as written, each epoch opens {len(names):,} files of about {units.size(size)}",
                    f"going by {len(some)} of them, that takes one thread {units.duration(seconds)} an epoch "
                    "here, and a cold or remote disk takes longer",
                    _cure_by_packing("Pack them into large shards", stage, pipeline),
                )
                return


def _mean_size(names: Iterable[bytes]) -> float | None:
    """Return the mean size of those files that are on this machine. No other machine may be contacted."""
    sizes = []
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(os.path.getsize(name))
    return statistics.fmean(sizes) if sizes else None


def _open_each(names: Iterable[bytes]) -> None:
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(name):  # Opening a pipe would disturb its writer.
                os.close(os.open(name, os.O_RDONLY))


def oversized_images(pipeline: Examined) -> Iterator[Finding]:
    for stage in _read_each_epoch(pipeline):
        if isinstance(stage, Map) and (resize := next(filter(_resizes, stage.function.ops), None)):
            if not _is_stored_picture(resize, stage):
                continue
            target = resize.inputs[1].constant
            if target is not None and (sides := sides_before(resize, stage)) is not None:
                # Super-resolution shrinks its input on purpose, and keeps the large image as its target.
                kept = datasets.flat_specs(pipeline.root.spec)
                if not any(part.shape.rank and part.shape[-3:-1] == sides for part in kept):
                    place = place_of_op(resize) or pipeline.place_of(stage)
                    size = int(target[0]), int(target[1])
                    cure = _cure_by_packing(
                        "Shrink them once", stage, pipeline, "--resize", "{}x{}".format(*size)
                    )
                    for found in oversized(sides, size, place, cure):
                        yield replace(found, cost=found.cost + _time_to_shrink(resize, stage))


def _time_to_shrink(resize: Op, stage: Map) -> str:
    """Return words for how long a few pictures take to come out of the resize, if that can be measured."""
    if (shrunk := _up_to(resize.outputs[0], stage)) is None or any(map(barriers.is_barrier, walk(shrunk))):
        return ""
    # A stage that reads ahead would have pictures ready before the clock starts.
    if batch_size(shrunk) or any(getattr(each, "parallel", False) for each in walk(shrunk)):
        return ""
    stopwatch = Stopwatch(policy.deadline(0.1), most=_FILES_TO_LOOK_AT, warm_up=1)
    with contextlib.suppress(tf.errors.OpError):
        list(stopwatch.over(datasets.flat_iterator(Prober(Budget(60)).for_timing(shrunk))))
    if not stopwatch.steps:
        return ""
    return f"; reading and shrinking one takes {units.duration(stopwatch.seconds_per_step())}"


def _is_stored_picture(resize: Op, stage: Map) -> bool:
    """Return whether the resize gets pixels as they are stored, and not a result such as a spectrogram."""
    before = edit.ancestry(stage.function.ops, values=resize.inputs[:1])
    earlier = (op for each in walk(stage.source) if isinstance(each, Map) for op in each.function.ops)
    return not any("FFT" in op.type or op.type in _MAKE_PICTURES for op in (*before, *earlier))


def _cure_by_packing(what: str, stage: Stage, pipeline: Examined, *options: str) -> str:
    """Return a cure with the command for these very files, if that gives the same pictures and labels."""
    if (folder := _folder_of_classes(stage, pipeline)) is None:
        given = "dataset.unbatch()" if batch_size(stage) else "dataset"
        return (
            f"{what}: call `tfspeed.pack({given}, 'packed')` before any random change, and go on from "
            "`tfspeed.load('packed')`."
        )
    packed = f"{folder}-packed"
    command = shlex.join(["tfspeed", "pack", folder, packed, *options])
    return f"{what}: run `{command}`, and read `tfspeed.load({packed!r}, shuffle=True)`."


def _folder_of_classes(stage: Stage, pipeline: Examined) -> str | None:
    """Return the folder of which the stage reads all pictures, if their labels number its subfolders."""
    lists = [names for each in walk(stage) if not each.inputs for names in datasets.file_names(each.owner)]
    targets = [each for each in pipeline.sides[1] if each.shape == () and not each.lineage.formula]
    if len(lists) != 1 or len(targets) != len(pipeline.sides[1]) or len(targets) != 1:
        return None
    paths = [os.path.abspath(os.fsdecode(name)) for name in tf.reshape(lists[0], [-1]).numpy()]
    if not (paths and paths[0].lower().endswith(_PICTURES) and os.path.isfile(paths[0])):
        return None
    folder = os.path.dirname(os.path.dirname(paths[0]))
    classes = sorted(entry.path for entry in os.scandir(folder) if entry.is_dir())
    numbers = {name: number for number, name in enumerate(classes)}
    columns = [(source, at) for source, at in targets[0].lineage.columns if source.kind is Kind.SLICES]
    given = [datasets.source_tensors(source.owner)[at].numpy().tolist() for source, at in columns]
    if given != [[numbers.get(os.path.dirname(path)) for path in paths]]:
        return None
    # One more than the script reads is enough to tell, however many there are.
    present = (os.path.join(within, name) for within, _, names in os.walk(folder) for name in names)
    pictures = (path for path in present if path.lower().endswith(_PICTURES))
    return folder if sorted(itertools.islice(pictures, len(paths) + 1)) == sorted(paths) else None


def _resizes(op: Op) -> bool:
    return op.type.startswith("Resize")


def oversized(
    sides: tuple[int, int], target: tuple[int, int], place: Place | None, cure: str
) -> Iterator[Finding]:
    if (ratio := math.prod(sides) / math.prod(target)) >= _FAR_LARGER:
        yield finding(
            "oversized-images",
            "slow",
            place,
            "images of about {} x {} are shrunk to {} x {} whenever they are read".format(*sides, *target),
            f"{ratio:.0f} times as many pixels are read as the model sees",
            cure,
        )


def sides_before(resize: Op, stage: Map) -> tuple[int, int] | None:
    image = resize.inputs[0]
    if image.shape[1:3].is_fully_defined():
        return int(image.shape[1]), int(image.shape[2])
    sides = sorted(
        ((one.shape[1], one.shape[2]) for one in pictures_before(resize, stage, True)), key=math.prod
    )
    return sides[len(sides) // 2] if sides else None


def _up_to(value: Value, stage: Map) -> Stage | None:
    """Return a map that gives only this value, unless other code could tell that it runs."""
    needed = edit.ancestry(stage.function.ops, values=[value])
    part = Function(
        stage.function.arguments, tuple(op for op in stage.function.ops if op in needed), (value,)
    )
    return None if function_effect(part) & OBSERVABLE else mapped(stage.source, part, None)


def pictures_before(op: Op, stage: Map, may_be_made_up: bool = False) -> list[np.ndarray]:
    """Return the op's first operand for a few elements, unless other code could tell that they are read."""
    is_real = not any(own_effect(each) & (Effect.PYTHON | Effect.UNKNOWN) for each in walk(stage.source))
    if (part := _up_to(op.inputs[0], stage)) is None or not (is_real or may_be_made_up):
        return []
    images = Prober(Budget(60)).sample(part, 7, policy.deadline(0.2))
    return [one.numpy() for [one] in images]

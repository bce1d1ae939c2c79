"""Follow the names of the files that maps read back to where they come from: arrays, or Python."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import own_effect, parallelizes_maps
from tfspeed.compiler.ir import (
    Effect,
    Filter,
    Function,
    Kind,
    Map,
    Op,
    Source,
    Stage,
    Trait,
    Value,
    families,
    walk,
)
from tfspeed.compiler.ir.ops import CACHED
from tfspeed.internals.data import datasets
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal

_MOST_COUNTED = 2_000_000
_DECODERS = ("DecodeJpeg", "DecodeAndCropJpeg", "DecodePng", "DecodeImage", "DecodeWav")
_SAMPLES, _PICTURE = 16_000, (256, 256, 3)
IN_STEP = Refusal("python", "each file must be read before the Python code that names it goes on")
# A constant or a captured array, a stage that makes the name in some way of its own, or else None.
NameSource = Value | tuple[Stage, int] | None


def sources_of_names(function: Function, source: Stage) -> list[NameSource]:
    """Return what the names of the files that a function of the source's elements reads are copies of."""
    names = [op.inputs[0] for op in function.ops if op.type == "ReadFile"]
    return list(_in_function(names, function, source))


def _in_function(values: Sequence[Value], function: Function, source: Stage) -> Iterator[NameSource]:
    waiting, seen = list(values), set[Value]()
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if value.given:
            yield value
        elif (op := function.producers.get(value)) is None:
            yield from _in_stage(source, function.arguments.index(value))
        elif op.type in families.COPIES:
            waiting += [operand for operand in op.inputs if operand.dtype == tf.string]
        else:
            yield None


def _in_stage(stage: Stage, part: int) -> Iterator[NameSource]:
    if isinstance(stage, Map):
        yield from _in_function([stage.function.results[part]], stage.function, stage.source)
    elif stage.kind is Kind.ZIP:
        places = [(s, n) for s in stage.inputs for n in range(len(datasets.flat_specs(s.spec)))]
        yield from _in_stage(*places[part])
    elif stage.inputs and (isinstance(stage, Filter) or stage.has(Trait.KEEPS_VALUES)):
        for source in stage.inputs[stage.kind is Kind.DIRECTED_INTERLEAVE :]:
            yield from _in_stage(source, part)
    else:
        yield stage, part


def distinct_files(function: Function, source: Stage) -> int | None:
    """Return how many files the function can read, if all their names are in arrays."""
    arrays = {}
    for each in sources_of_names(function, source):
        if isinstance(each, Value):
            array = each.captured if each.captured is not None else each.constant
        elif each is not None and isinstance(each[0], Source) and each[0].has(Trait.IN_MEMORY):
            held = datasets.source_tensors(each[0].owner)
            array = held[each[1]] if each[0].kind in (Kind.SLICES, Kind.TENSOR) and held else None
        else:
            return None
        if array is None or np.prod(array.shape) > _MOST_COUNTED:
            return None
        arrays[id(array)] = array
    return len({name for array in arrays.values() for name in np.ravel(array).tolist()}) or None


def files_named_by(stage: Stage, root: Stage) -> dict[int, tuple[str, tuple[int, ...]]]:
    """Return the decoder and shape of each picture or sound that a part of the stage's elements names."""
    found = {}
    for later in walk(root):
        for op in later.function.ops if isinstance(later, Map) else ():
            if op.type == "ReadFile" and (kind := _kind_of_file(op.outputs[0], later)) is not None:
                sources = _in_function(op.inputs[:1], later.functions["f"], later.source)
                found.update(
                    {each[1]: kind for each in sources if isinstance(each, tuple) and each[0] is stage}
                )
    return found


def _kind_of_file(contents: Value, stage: Stage) -> tuple[str, tuple[int, ...]] | None:
    function = stage.functions["f"]
    readers = Function((), tuple(function.consumers.get(contents, ())), ())
    if (decoder := next((op for op in readers.all_ops() if op.type in _DECODERS), None)) is None:
        return None
    shape = barriers.shape_in_use(decoder.outputs[0], function)
    if decoder.type == "DecodeWav":
        return decoder.type, (_SAMPLES, max(decoder.attr("desired_channels"), 1))
    is_picture = (
        shape is not None and shape.rank == 3 and shape[2] <= 4 and decoder.type != "DecodeAndCropJpeg"
    )
    return decoder.type, tuple(shape) if is_picture else _PICTURE  # type: ignore[arg-type]


def reads_file(op: Op) -> bool:
    inner = [
        *(other for body in op.bodies for other in body.all_ops()),
        *(op.cache.body.ops if op.cache else ()),
    ]
    return any(each.type in families.FILE_READS for each in (op, *inner))


def reads_in_step(stage: Stage, root: Stage) -> bool:
    """Return whether the stage reads a file before the Python code ahead of it runs again.

    That code may then delete the file or write the next example to it. Behind a buffer that was a race.
    """
    return (
        isinstance(stage, Map) and any(map(reads_file, stage.function.ops)) and _follows_python(stage, root)
    )


def delays_a_read(old: Stage, new: Stage) -> bool:
    """Return whether the new version of a pipeline reads a file later that the old one read in step."""

    def delayed(root: Stage) -> int:
        later = (stage for stage in walk(root) if isinstance(stage, Map) and not _follows_python(stage, root))
        return sum(reads_file(op) for stage in later for op in stage.function.ops)

    return any(reads_in_step(stage, old) for stage in walk(old)) and delayed(new) > delayed(old)


def _follows_python(stage: Stage, root: Stage) -> bool:
    if own_effect(stage) & (Effect.PYTHON | Effect.UNKNOWN):
        return True
    return not _holds_elements(stage, root) and any(_follows_python(source, root) for source in stage.inputs)


def _holds_elements(stage: Stage, root: Stage) -> bool:
    if "num_parallel_calls" in stage.arguments:
        return stage.number("num_parallel_calls") != 1
    if isinstance(stage, Map):
        return _is_parallelized(stage, root)
    size = next((stage.number(name) for name in ("batch_size", "buffer_size") if name in stage.arguments), 0)
    return size < 0 or size > (stage.kind is not Kind.PREFETCH)


def _is_parallelized(stage: Map, root: Stage) -> bool:
    """Return whether tf.data runs a serial map in parallel, or did before a cache was put in it."""
    ops = (op for op in stage.function.all_ops() if CACHED not in op.attrs)
    if stage.arguments.get("force_synchronous") or any(graphs.is_stateful(op.type) for op in ops):
        return False
    return parallelizes_maps(root)

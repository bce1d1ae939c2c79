"""Decode only what a crop keeps: `slice(decode_jpeg(file))` becomes `slice(decode_and_crop_jpeg(file))`.

The decoder stops reading below the window, so it would not notice that a file is damaged there. It
also smooths an incomplete progressive file in another way. Only files whose markers show none of
that are decoded in part; all others, and files in other formats, are decoded whole as before.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Kind, Map, Op, Stage, Value, edit, indices_of, place_of_op
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, Effect, function_effect
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.chain import Chain
from tfspeed.compiler.rewriting.crop_writer import with_crops_first
from tfspeed.compiler.rewriting.crops import FREE, looks_like_a_crop, region_of, window_of
from tfspeed.compiler.rewriting.jpeg.markers import is_plain_jpeg
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths
from tfspeed.refusal import Refusal

# Colour is interpolated from neighbouring pixels, which are missing at the edge of what is decoded.
_MARGIN = 2
_SETTINGS = ("channels", "dct_method", "try_recover_truncated", "acceptable_fraction")
_DECODERS = ("DecodeJpeg", "DecodeImage")


def crop_jpeg(stage: Stage, facts: Facts) -> Proposals:
    if not isinstance(stage, Map) or not any(map(looks_like_a_crop, stage.function.ops)):
        return
    stages = runs.maps_up_to(stage, lambda earlier: earlier.kind is Kind.PREFETCH)
    while stages and not any(op.type in _DECODERS for f in stages[0].functions.values() for op in f.ops):
        del stages[0]
    if not stages:
        return
    run = _with_bare_crops(runs.run_of(stages))
    lengths, pairs = SymbolicLengths(run.function), {}
    for decode in (op for op in run.function.ops if op.type in _DECODERS):
        uses = [op for op in run.function.consumers.get(decode.outputs[0], ()) if op.type != "Shape"]
        if not (crops := [op for op in uses if _cuts_rows_or_columns(op, decode.outputs[0], lengths)]):
            continue
        if why := _why_not(decode, uses, run, facts.downstream[stage].skips_errors):
            yield why.at(place_of_op(decode) or run.place)
        else:
            pairs[decode] = crops[0]
    if pairs:
        new = runs.to_stages(runs.edited(run, _decoding_windows(run, pairs)), facts)
        yield Rewrite(new, "only the crop of a JPEG is decoded", place_of_op(next(iter(pairs))) or run.place)


def _with_bare_crops(run: Chain) -> Chain:
    """Return the run with each crop moved ahead of the ops that cost nothing."""
    # tf.image wraps a crop in a new axis and in checks of its shape.
    lengths = SymbolicLengths(run.function)
    crops = {op: window for op in run.function.ops if (window := window_of(op, lengths)) is not None}
    region = region_of(crops, lengths, [op for op in run.function.ops if op.type not in FREE])
    return with_crops_first(run, lengths, crops, region) if region else run


def _cuts_rows_or_columns(op: Op, image: Value, lengths: SymbolicLengths) -> bool:
    if op.inputs[0] is not image or image.shape.rank != 3 or image.dtype != tf.uint8:
        return False
    if op.type == "StridedSlice" and (op.inputs[3].constant is None or any(op.inputs[3].constant != 1)):
        return False
    return any((window_of(op, lengths) or ())[:2])


def _why_not(decode: Op, uses: Sequence[Op], run: Chain, skips_errors: bool) -> Refusal | None:
    if len(uses) > 1 or decode.outputs[0] in run.function.results:
        return Refusal("needs-whole", "more of the image is used than one crop")
    if decode.attr("fancy_upscaling") is False or decode.attr("ratio", 1) != 1:
        reason = "with a ratio or without fancy_upscaling, a window may get other colours"
        return Refusal("decoder-setting", reason)
    if skips_errors and function_effect(run.function) & (DRAWS_IN_ORDER | Effect.WRITES):
        return Refusal("ignore-errors", "a bad file could use up a seeded draw before it fails")
    return None


def _decoding_windows(run: Chain, pairs: dict[Op, Op]) -> list[tuple[Op, int]]:
    states: dict[Value, tuple[Value, ...]] = {}
    placed: list[tuple[Op, int]] = []
    for op in run.function.ops:
        image = op.inputs[0] if op.inputs else None
        if op in pairs:
            bare = replace(op, after=frozenset())
            added, state = edit.spliced(functools.partial(_opened, bare), op.inputs)
            states[op.outputs[0]] = (*op.inputs, *state)
        elif image is None or image not in states:
            placed.append((op, run.stage_indices[op]))
            continue
        elif op.type == "Shape":
            cast = Op("Cast", states[image][2:3], op.outputs)
            added = (cast.with_attrs(SrcT=tf.int32, DstT=op.outputs[0].dtype),)
        else:
            body = functools.partial(_cropped, run.function.producers[image], op)
            added, [part] = edit.spliced(body, (*states[image], *op.inputs[1:]))
            added = (*added, edit.identity(part, op.outputs[0]))
        placed += [
            (replace(new, after=new.after | op.after, traceback=op.traceback), run.stage_indices[op])
            for new in added
        ]
    return placed


def _cropped(decode: Op, crop: Op, contents: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
    state, (begin, size, *_) = operands[:3], operands[3:]
    if crop.type == "StridedSlice":
        begin, size = _as_slice(crop, tf.cast(state[1], begin.dtype), begin, size)
    return [_decoded_window(decode, contents, state, begin, size)]


def _as_slice(crop: Op, shape: tf.Tensor, begin: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the begin and size of a strided slice."""
    # Python's rules: a negative index counts from the end, and one that is out of range is clamped.

    def settled(indices: list[tf.Tensor]) -> tf.Tensor:
        given = tf.stack(indices)
        return tf.minimum(tf.maximum(tf.where(given < 0, given + shape, given), 0), shape)

    axes, zero = indices_of(crop, 3), tf.zeros([], shape.dtype)
    first = settled([zero if index.from_start else begin[index.position] for index in axes])
    last = settled([shape[index.axis] if index.to_end else end[index.position] for index in axes])
    return first, tf.maximum(last - first, 0)


def _opened(decode: Op, contents: tf.Tensor) -> list[tf.Tensor]:
    """Return whether the file is plain, its shape once decoded, and the whole image if it is not plain."""

    def from_header() -> tuple[tf.Tensor, tf.Tensor]:
        height, width, stored = tf.unstack(tf.io.extract_jpeg_shape(contents))
        channels = decode.attr("channels") or tf.minimum(stored, 3)
        return tf.stack([height, width, channels]), tf.zeros([0, 0, 0], tf.uint8)

    def from_pixels() -> tuple[tf.Tensor, tf.Tensor]:
        [image] = emit(decode, [contents])[1]
        return tf.ensure_shape(tf.shape(image), [3]), image

    plain = is_plain_jpeg(contents)
    return [plain, *tf.cond(plain, from_header, from_pixels)]


def _decoded_window(
    decode: Op, contents: tf.Tensor, state: Sequence[tf.Tensor], begin: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """Return a slice of the decoded image, given the `state` that `_opened` returned."""
    plain, shape, whole = state

    def in_part() -> tf.Tensor:
        # What is decoded is never empty nor outside the image. A bad window then fails in the slice.
        limit, start, extent = tf.cast(shape[:2], begin.dtype), begin[:2], size[:2]
        first = tf.minimum(tf.maximum(start - _MARGIN, 0), limit - 1)
        last = tf.where(extent < 0, limit, tf.minimum(start + extent + _MARGIN, limit))
        box = tf.cast(tf.concat([first, tf.maximum(last - first, 1)], 0), tf.int32)
        settings = {name: decode.attr(name) for name in _SETTINGS if name in decode.attrs}
        part = tf.raw_ops.DecodeAndCropJpeg(contents=contents, crop_window=box, **settings)
        return _slice_by_rows(part, begin - tf.pad(first, [[0, 1]]), size)

    return tf.cond(plain, in_part, lambda: tf.slice(whole, begin, size))


def _slice_by_rows(image: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Return `tf.slice` of an image by way of a matrix, out of which whole rows are copied at once."""
    height, _, channels = tf.unstack(tf.shape(image, tf.int64))
    (top, left, first), (rows, columns, count) = (tf.unstack(tf.cast(v, tf.int64)) for v in (begin, size))
    width = tf.where(columns < 0, columns, columns * channels)
    flat = tf.slice(tf.reshape(image, [height, -1]), [top, left * channels], [rows, width])
    rows, width = tf.unstack(tf.shape(flat, tf.int64))
    return tf.slice(tf.reshape(flat, [rows, width // channels, channels]), [0, 0, first], [-1, -1, count])

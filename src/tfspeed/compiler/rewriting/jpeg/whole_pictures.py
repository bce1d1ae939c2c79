"""Split `decode_and_crop_jpeg(file, window)` into decoding the file, which a cache can keep, and cropping it.

All the windows of one file share its picture, also those inside branches.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, edit, families
from tfspeed.compiler.ir.copies import renewed
from tfspeed.compiler.ir.ops import SKIPPABLE
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.rewriting.chain import Chain
from tfspeed.compiler.rewriting.jpeg import markers, pixels
from tfspeed.internals.graph import graphs

_SETTINGS = ("channels", "dct_method", "try_recover_truncated", "acceptable_fraction")

_CONTENTS, _WINDOW = tf.TensorSpec([], tf.string), tf.TensorSpec([4], tf.int32)

_Settings = tuple[tuple[str, object], ...]
_Decoding = tuple[Value, _Settings]  # a file's contents, and how they are decoded


def with_whole_pictures(chain: Chain, recurring: Collection[Value], cacheable: Collection[Op]) -> Chain:
    """Return the chain with each of the `recurring` files decoded whole, if not all its windows recur."""
    function, placed = chain.function, dict[Op, int]()
    sure = {each for op in function.ops for each in _decodings(op, on_every_path=True)}
    if not sure or not pixels.matches_the_decoder():
        return chain
    pictures: dict[_Decoding, Sequence[Value]] = {}
    for op in function.ops:
        added: list[Op] = []
        wanted = [] if op in cacheable else _decodings(op, on_every_path=False)
        # A file that some path leaves unread may be one that cannot be decoded.
        for decoding in (each for each in wanted if each[0] in recurring and each in sure):
            if decoding not in pictures:
                opening, pictures[decoding] = edit.applied(renewed(_opening(decoding[1])), decoding[:1])
                added += (replace(new, traceback=op.traceback) for new in opening)
        added += _cropping(op, pictures) if wanted else [op]
        placed.update(dict.fromkeys(added, chain.stage_indices[op]))
    if not pictures:
        return chain
    return replace(
        chain, function=Function(function.arguments, tuple(placed), function.results), stage_indices=placed
    )


def _own_decoding(op: Op) -> _Decoding | None:
    if op.type != "DecodeAndCropJpeg" or op.attr("fancy_upscaling") is False or op.attr("ratio", 1) != 1:
        return None
    if op.inputs[0].shape.rank != 0 or op.inputs[1].shape != [4]:
        return None
    return op.inputs[0], tuple((name, op.attr(name)) for name in _SETTINGS if name in op.attrs)


def _decodings(op: Op, on_every_path: bool) -> list[_Decoding]:
    """Return what the op decodes windows of, by itself or in its branches."""
    if op.type not in families.BRANCHES:
        return list(filter(None, [_own_decoding(op)]))
    paths = [list(_decodings_of_branch(op, body, on_every_path)) for body in op.bodies]
    found = dict.fromkeys(each for path in paths for each in path)
    return [each for each in found if not on_every_path or all(each in path for path in paths)]


def _decodings_of_branch(op: Op, body: Function, on_every_path: bool) -> Iterator[_Decoding]:
    operands = dict(zip(body.arguments, op.body_operands, strict=True))
    for inner in body.ops:
        yield from ((operands[v], how) for v, how in _decodings(inner, on_every_path) if v in operands)


@functools.cache  # Tracing takes a third of a second, and each pass over a chain would do it again.
def _opening(settings: _Settings) -> Function:
    def body(contents: tf.Tensor) -> list[tf.Tensor]:
        def picture() -> pixels.Picture:
            return pixels.picture_of(contents, dict(settings))

        return graphs.rare_branch(markers.starts_like_a_jpeg(contents), picture, pixels.no_picture)

    function = trace(body, [_CONTENTS])
    return replace(
        function, ops=tuple(op.with_attrs(**{SKIPPABLE: True}) if op.bodies else op for op in function.ops)
    )


@functools.cache
def _cutting(settings: _Settings) -> Function:
    def body(contents: tf.Tensor, window: tf.Tensor, *picture: tf.Tensor) -> list[tf.Tensor]:
        def as_written() -> list[tf.Tensor]:
            return [tf.raw_ops.DecodeAndCropJpeg(contents=contents, crop_window=window, **dict(settings))]

        return [pixels.window_from(pixels.Picture(*picture), window, as_written)]

    return trace(body, [_CONTENTS, _WINDOW, *(value.spec for value in _opening(settings).results)])


def _cropping(op: Op, pictures: Mapping[_Decoding, Sequence[Value]]) -> list[Op]:
    """Return the ops that do the work of `op` with these pictures."""
    if not (used := [each for each in _decodings(op, on_every_path=False) if each in pictures]):
        return [op]
    if op.type in families.BRANCHES:
        inputs = (*op.inputs, *(value for each in used for value in pictures[each]))
        changed = op.with_bodies(lambda body: _branch_with_pictures(op, body, {e: pictures[e] for e in used}))
        return [replace(changed, inputs=inputs).with_attrs(Tin=[value.dtype for value in inputs[1:]])]

    ops, [image] = edit.applied(renewed(_cutting(used[0][1])), (*op.inputs, *pictures[used[0]]))
    last = replace(edit.identity(image, op.outputs[0]), done=op.done)
    return [replace(new, after=new.after | op.after, traceback=op.traceback) for new in (*ops, last)]


def _branch_with_pictures(op: Op, body: Function, pictures: Mapping[_Decoding, Sequence[Value]]) -> Function:
    added = {each: [Value(v.dtype, v.shape) for v in picture] for each, picture in pictures.items()}
    inside = {
        (argument, how): picture
        for (contents, how), picture in added.items()
        for argument, operand in zip(body.arguments, op.body_operands, strict=True)
        if operand is contents
    }
    arguments = (*body.arguments, *(value for picture in added.values() for value in picture))
    return Function(
        arguments, tuple(new for inner in body.ops for new in _cropping(inner, inside)), body.results
    )

"""Decode the bit masks of a StridedSlice into what it does to each axis."""

from dataclasses import dataclass

from tfspeed.compiler.ir.ops import Op


@dataclass(frozen=True)
class Index:
    axis: int | None  # of the operand; None for a new axis
    result_axis: int
    position: int | None = None  # in begin, end and strides; None where the whole axis is taken
    shrinks: bool = False
    from_start: bool = True
    to_end: bool = True


def indices_of(op: Op, rank: int) -> list[Index]:
    """Return one entry for each axis of the operand, and for each new axis, in order."""
    count = op.inputs[1].shape[0]

    def has(mask: str, position: int) -> bool:
        return bool(op.attr(f"{mask}_mask") >> position & 1)

    named = sum(not has("ellipsis", p) and not has("new_axis", p) for p in range(count))
    positions: list[int | None] = []
    for position in range(count):
        positions.extend([None] * (rank - named) if has("ellipsis", position) else [position])
    if not op.attr("ellipsis_mask"):
        positions.extend([None] * (rank - named))

    indices, axis, result_axis = [], 0, 0
    for at in positions:
        if at is None:
            index = Index(axis, result_axis)
        elif has("new_axis", at):
            index = Index(None, result_axis)
        else:
            index = Index(axis, result_axis, at, has("shrink_axis", at), has("begin", at), has("end", at))
        indices.append(index)
        axis += index.axis is not None
        result_axis += not index.shrinks
    return indices

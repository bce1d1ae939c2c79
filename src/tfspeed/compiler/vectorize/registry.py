"""Every batching rule, by op type."""

from collections.abc import Mapping

from tfspeed.compiler.vectorize.call import Rule
from tfspeed.compiler.vectorize.ragged import elementwise as row_elementwise
from tfspeed.compiler.vectorize.ragged import reductions as row_reductions
from tfspeed.compiler.vectorize.ragged import shapes as row_shapes
from tfspeed.compiler.vectorize.ragged import slicing as row_slicing
from tfspeed.compiler.vectorize.random import draws
from tfspeed.compiler.vectorize.rules import (
    assertions,
    branches,
    cached,
    casts,
    colours,
    convolutions,
    elementwise,
    gathering,
    images,
    linear_algebra,
    lookups,
    parsing,
    reductions,
    shapes,
    signals,
    slicing,
    strings,
)

RULES: Mapping[str, Rule] = {
    **elementwise.RULES,
    **casts.RULES,
    **reductions.RULES,
    **shapes.RULES,
    **slicing.RULES,
    **gathering.RULES,
    **linear_algebra.RULES,
    **branches.RULES,
    **cached.RULES,
    **assertions.RULES,
    **draws.RULES,
    **parsing.RULES,
    **strings.RULES,
    **lookups.RULES,
    "RaggedTensorToTensor": row_shapes.fit_row,
    **images.RULES,
    **colours.RULES,
    **convolutions.RULES,
    **signals.RULES,
}
# For ops that have an operand of varying length.
ROW_RULES: Mapping[str, Rule] = {
    **row_elementwise.RULES,
    **row_slicing.RULES,
    **row_shapes.RULES,
    **row_reductions.RULES,
    **strings.ROW_RULES,
    **lookups.RULES,
    **branches.RULES,
    "Assert": assertions.assert_all,
}
# These take their row rule also where only their result varies in length, as in `x[:count]`.
ROW_SOURCES = frozenset(("StridedSlice", "Slice", "Pad", "PadV2", "Tile", "Fill", "Range", "Where"))

"""Every batching rule, by op type."""

from collections.abc import Mapping

from tfspeed.pipeline.batching import (
    branches,
    cached,
    casts,
    checks,
    colours,
    convolutions,
    draws,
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
from tfspeed.pipeline.batching.call import Rule
from tfspeed.pipeline.batching.rows import elementwise as row_elementwise
from tfspeed.pipeline.batching.rows import reductions as row_reductions
from tfspeed.pipeline.batching.rows import shapes as row_shapes
from tfspeed.pipeline.batching.rows import slicing as row_slicing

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
    **checks.RULES,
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
    "Assert": checks.assert_all,
}
# These take their row rule also where only their result varies in length, as in `x[:count]`.
ROW_SOURCES = frozenset(("StridedSlice", "Slice", "Pad", "PadV2", "Tile", "Fill", "Range", "Where"))

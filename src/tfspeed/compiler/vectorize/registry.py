"""List every batching rule by the type of its op."""

from collections.abc import Mapping

from tfspeed.compiler.vectorize.call import Rule
from tfspeed.compiler.vectorize.ragged import elementwise as ragged_elementwise
from tfspeed.compiler.vectorize.ragged import ordering, packed, scattering
from tfspeed.compiler.vectorize.ragged import reductions as ragged_reductions
from tfspeed.compiler.vectorize.ragged import shapes as ragged_shapes
from tfspeed.compiler.vectorize.ragged import slicing as ragged_slicing
from tfspeed.compiler.vectorize.random import draws
from tfspeed.compiler.vectorize.random import rows as random_rows
from tfspeed.compiler.vectorize.rules import (
    casts,
    control_flow,
    elementwise,
    gathering,
    histograms,
    images,
    linear_algebra,
    lookups,
    parsing,
    reductions,
    shapes,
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
    **histograms.RULES,
    **linear_algebra.RULES,
    **control_flow.RULES,
    **draws.RULES,
    **random_rows.RULES,
    **packed.RULES,
    **parsing.RULES,
    **strings.RULES,
    **lookups.RULES,
    "RaggedTensorToTensor": ragged_shapes.fit_row,
    **images.RULES,
}
# For ops that have an operand of varying length.
ROW_RULES: Mapping[str, Rule] = {
    **ragged_elementwise.RULES,
    **ragged_slicing.RULES,
    **ragged_shapes.RULES,
    **ragged_reductions.RULES,
    **ordering.RULES,
    **packed.ROW_RULES,
    **scattering.RULES,
    **random_rows.ROW_RULES,
    **casts.ROW_RULES,
    **strings.ROW_RULES,
    **lookups.ROW_RULES,
    **control_flow.ROW_RULES,
}
# These take their row rule also where only their result varies in length, as in `x[:count]`.
ROW_SOURCES = frozenset(
    (
        "StridedSlice",
        "Slice",
        "Pad",
        "PadV2",
        "Tile",
        "Fill",
        "Range",
        "Where",
        "TopKV2",
        "Reshape",
        "GatherV2",
    )
).union(scattering.RULES, random_rows.ROW_RULES)

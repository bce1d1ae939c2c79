"""Values whose first axis has another length in each example, such as the words of a line."""

from tfspeed.compiler.vectorize.ragged.layout import to_padded, to_stacked

__all__ = ["to_padded", "to_stacked"]

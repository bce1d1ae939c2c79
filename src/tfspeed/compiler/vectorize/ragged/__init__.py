"""Batch ops on *rows*: values whose first axis has another length in each example, such as a line's words."""

from tfspeed.compiler.vectorize.ragged.layout import to_padded, to_stacked

__all__ = ["to_padded", "to_stacked"]

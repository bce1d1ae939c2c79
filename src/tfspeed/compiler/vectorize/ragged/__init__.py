"""Batch ops on *rows*: values whose first axis has another length in each example, such as a line's words."""

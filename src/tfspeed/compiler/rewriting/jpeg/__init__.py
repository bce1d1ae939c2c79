"""Decode a part of a JPEG in place of the whole, or the whole in place of its parts, to the same pixels."""

"""Edits and checks of the IR that passes share."""

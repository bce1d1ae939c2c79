"""Backups of a `fit`, and the checks that a backup belongs to the training that would carry on from it."""

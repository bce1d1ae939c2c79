"""Passes that do work for whole batches in place of single examples."""

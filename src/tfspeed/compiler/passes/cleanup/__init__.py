"""Passes over the whole pipeline that follow every pass that has changed it."""

"""Decide when each of a script's datasets is compiled, and when its fast form is read."""

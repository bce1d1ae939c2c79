"""What can be proved of a pipeline: its effects, its errors, its ranges and what recurs in it."""

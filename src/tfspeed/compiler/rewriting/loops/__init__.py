"""Run all the iterations of a loop as one batch, although each takes state from the one before.

Only a few numbers, such as counts and lengths, are worked out in turn, and XLA does that. A row that grows
at its end and is cut at its start is always a stretch of the *log*: all that was ever appended to it. So once
its lengths are known, so are its contents in every iteration, and the batching rules do the rest.
"""

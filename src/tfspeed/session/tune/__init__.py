"""`tfspeed tune`: run a script up to its first `fit` in fresh processes, and make trials there."""

"""`tfspeed profile`: run a script up to its first training, and measure that."""

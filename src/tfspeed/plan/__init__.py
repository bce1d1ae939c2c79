"""A plan holds what `tfspeed tune` decided."""

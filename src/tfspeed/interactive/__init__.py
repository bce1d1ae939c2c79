"""`tfspeed.enable` and the magics, which work inside a program or a kernel that is already running."""

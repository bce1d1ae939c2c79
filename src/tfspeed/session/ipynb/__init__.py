"""Read a notebook file, and run its cells as one program."""

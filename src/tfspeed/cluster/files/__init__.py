"""Let several workers run a script that writes files as if it ran once."""

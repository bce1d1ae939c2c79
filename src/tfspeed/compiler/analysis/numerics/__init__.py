"""Find where a float may be rounded another way, and where it must keep every bit."""

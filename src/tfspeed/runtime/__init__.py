"""What a compiled pipeline needs while it runs: caches, loader processes and the memory budget."""

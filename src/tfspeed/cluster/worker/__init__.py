"""One worker process: its start and end, its seeds, and what it does with the script's calls."""

"""Run the user's Python loaders in worker processes, or replay what they gave."""

"""The dataset that a program gets: how its epochs start, and when the pipeline as written takes over."""

"""Choose the passes that make a pipeline faster, by verifying and timing each candidate."""

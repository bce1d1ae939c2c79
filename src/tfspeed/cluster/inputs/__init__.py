"""Let each worker make its own rows of every batch, where that gives the rows that the chief would send."""

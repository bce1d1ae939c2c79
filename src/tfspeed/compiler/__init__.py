"""The pipeline compiler: it reads a Dataset into an IR, applies passes, and builds a Dataset again."""

"""The passes. A pass is a pure function: it never runs or times a pipeline."""

"""Run the frozen layers of a model once for each example, and keep what they give."""

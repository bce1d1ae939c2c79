"""Take a model's train steps in groups, with XLA switched, or in another precision."""

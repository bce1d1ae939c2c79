"""Cut a step that JAX has traced."""

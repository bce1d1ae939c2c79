"""From the IR to a Dataset."""

"""Find the fastest settings of the train step and of the process."""

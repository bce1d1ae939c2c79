"""Which work of a pipeline may be cached, and under which key."""

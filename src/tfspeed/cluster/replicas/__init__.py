"""Split a model's steps between replicas, with the result that one device would give."""

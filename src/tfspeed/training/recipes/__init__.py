"""Recipes change what is trained, to reach the same validation score sooner."""

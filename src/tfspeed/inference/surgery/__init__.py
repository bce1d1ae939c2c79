"""Rewrite a Keras model into a smaller one."""

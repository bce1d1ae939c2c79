"""The train step of Keras on JAX. Import these modules only where that is the backend."""

"""The private names of JAX, PyTorch and Keras 2. No module here imports any of them."""

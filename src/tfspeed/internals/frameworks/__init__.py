"""The private names of JAX, PyTorch and Keras 2. No module here imports any of them."""

import sys

_CORES = {"jax": "jax._src", "torch": "torch._C"}


def is_genuine(library: str) -> bool:
    """Return whether the module of this name is the library, and not a folder that lies beside the script."""
    return _CORES.get(library, library) in sys.modules

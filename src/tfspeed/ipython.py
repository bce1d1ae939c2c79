"""Find the IPython shell in which this process runs its cells, if there is one. Imports no IPython."""

import sys
from typing import Any


def running_shell() -> Any:
    # Keras imports IPython wherever it is installed, so its presence says nothing.
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_kernel() -> bool:
    """Return whether output goes to a notebook, which shows HTML."""
    return getattr(running_shell(), "kernel", None) is not None

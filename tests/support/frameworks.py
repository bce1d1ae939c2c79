"""The environment of a process that trains with one framework. `make` gives JAX and PyTorch a folder each."""

import os
import sys
from pathlib import Path

import pytest

_FOLDER = "TFSPEED_TEST_FRAMEWORKS"


def environment(framework):
    """`framework` is "tensorflow", "jax", "torch" or "keras-2". Outside `make`, a missing one is skipped."""
    if framework in ("tensorflow", "keras-2"):
        legacy = {"TF_USE_LEGACY_KERAS": "1"} if framework == "keras-2" else {}
        return {**os.environ, "KERAS_BACKEND": "tensorflow", **legacy}
    folder = Path(os.environ.get(_FOLDER, Path(sys.prefix, "frameworks")), framework)
    if not folder.is_dir():
        (pytest.fail if _FOLDER in os.environ else pytest.skip)(f"{folder} is missing: `make` installs it")
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(folder))))
    # Without JAX_PLATFORMS, JAX would look for a TPU.
    return {**os.environ, "PYTHONPATH": path, "KERAS_BACKEND": framework, "JAX_PLATFORMS": "cpu"}

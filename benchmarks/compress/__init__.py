"""`tfspeed compress` on models trained here. TensorFlow is imported only by the part that is asked for."""

import importlib
from functools import partial


def _rows(name):
    return getattr(importlib.import_module("benchmarks.compress.parts"), name)()


PARTS = {
    f"compress-{name.replace('_', '-')}": partial(_rows, name)
    for name in ("as_trained", "fine_tuned", "damaged", "sparsity", "mobilenet")
}

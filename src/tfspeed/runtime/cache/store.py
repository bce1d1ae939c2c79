"""The caches behind a pipeline's ops."""

from types import SimpleNamespace
from typing import Any


def store_of(op: Any) -> Any:
    return SimpleNamespace(plan=op.cache)


def stores_of(root: Any) -> list[Any]:
    return [*(op.cache for op in root.all_ops() if op.cache), *(c for s in root.inputs for c in stores_of(s))]

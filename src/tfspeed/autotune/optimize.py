"""Provide `tfspeed.optimize`, which checks its arguments and starts a search."""

import os
from collections.abc import Iterable

import tensorflow as tf

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.failures import Guard
from tfspeed.messages import say
from tfspeed.settings import DEFAULT_BUDGET, Settings


def optimize(
    dataset: tf.data.Dataset,
    *,
    plan: str | os.PathLike[str] | None = None,
    cache: bool | str | os.PathLike[str] = True,
    budget: float = DEFAULT_BUDGET,
    memory: int | str | None = None,
    allow: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
) -> tf.data.Dataset:
    """Return a faster dataset with the same elements, or `dataset` itself if nothing measures faster.

    Args:
        dataset: The finished pipeline, with its batch.
        plan: A file from `tune` or `save_plan`. A pipeline that it names is rewritten with no search.
        cache: Whether pure work may be kept in memory; a folder also keeps it on disk, between runs.
        budget: The most seconds that the search may take.
        memory: Bytes, or a size such as "2GB", for all of this process's caches and buffers together.
            By default a quarter of what is available.
        allow: "reorder" permits another order of examples, and "pure-python" treats Python loaders as
            free of side effects.
        skip: Names of rewrites to leave out.
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"tfspeed.optimize takes a tf.data.Dataset, not {type(dataset).__name__}")
    settings = Settings.checked(budget, allow, skip, cache, memory).following(plan)
    if plan is not None and not settings.planned:
        say(f"{plan} has no pipelines, so this one is searched")
    with Guard("optimizing a dataset", "The dataset stays as written."):
        # Imported here because it uses TensorFlow's private names, which a new version may have moved.
        from tfspeed.autotune.search import search
        from tfspeed.optimized.dataset import CompiledDataset

        fast = search(dataset, settings, AccessPattern()).dataset
        if fast is not dataset and isinstance(fast, CompiledDataset):
            fast.search_again = lambda written, access: search(written, settings, access).dataset
        return fast
    return dataset

"""Under a script's own multi-worker strategy, every worker reads and shards the pipeline itself."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfspeed.adapters.calls import is_dataset
from tfspeed.cluster.transport.team import Team
from tfspeed.internals.data import datasets
from tfspeed.internals.distribute import distribute_start
from tfspeed.internals.patches import owner_of, patch


def agreed(dataset: tf.data.Dataset, team: Team) -> tf.data.Dataset:
    """TensorFlow shards a dataset by its graph, so all workers use one plan, or else none."""
    if team.agree("the plan", distribute_start.outline(dataset)):
        return dataset
    return datasets.unwrapped(dataset) if isinstance(dataset, datasets.Optimized) else dataset


def install(team: Team) -> None:
    """For hand-written loops. It must come before the hook that optimizes their datasets."""

    def distribute(
        original: Callable[..., Any], strategy: Any, dataset: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if is_dataset(dataset) and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            dataset = agreed(dataset, team)
        return original(strategy, dataset, *args, **kwargs)

    name = "experimental_distribute_dataset"
    patch(owner_of(tf.distribute.Strategy, name), name, distribute)

"""Make all workers use one plan for a pipeline that a script's own multi-worker strategy shards."""

from typing import Any

import tensorflow as tf

from tfspeed.adapters.calls import is_dataset
from tfspeed.cluster.transport.team import Team
from tfspeed.internals.data import datasets
from tfspeed.internals.distribute import dataset_contents
from tfspeed.internals.patches import Original, owner_of, patch


def with_shared_plan(dataset: tf.data.Dataset, team: Team) -> tf.data.Dataset:
    """Return the dataset, or its original if the workers' plans differ: TensorFlow shards by the graph."""
    # This module is imported with TensorFlow, which may be in the middle of Keras's import.
    from tfspeed.internals.data.handles import Reader
    from tfspeed.optimized import unwatched

    # The strategy would otherwise get another form of a dataset from `optimize` than the one agreed on.
    dataset = unwatched.form_for(dataset, Reader.WORKERS)
    if team.agree("the plan", dataset_contents.outline(dataset)):
        return dataset
    return datasets.unwrapped(dataset) if isinstance(dataset, datasets.Optimized) else dataset


def install(team: Team) -> None:
    """Share the plans of hand-written loops too. Call this before the session patches TensorFlow."""

    def distribute(original: Original, strategy: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dataset(dataset) and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            dataset = with_shared_plan(dataset, team)
        return original(strategy, dataset, *args, **kwargs)

    name = "experimental_distribute_dataset"
    patch(owner_of(tf.distribute.Strategy, name), name, distribute)

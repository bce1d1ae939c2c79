"""TensorFlow's runtime in a worker: its start, its seeds, and its datasets."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import data_service_ops
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

from tfspeed.internals import datasets
from tfspeed.internals.patches import patch, patched


def before_start(callback: Callable[[bool], None]) -> None:
    """Call back after the script has configured TensorFlow, and before its first op.

    The callback is told whether it is the script's own multi-worker strategy that starts it.
    """

    def starting(original: Callable[..., None], runtime: Any) -> None:
        undo()
        callback(runtime._collective_ops_server_def is not None)
        original(runtime)

    undo = patch(context.Context, "ensure_initialized", starting)


def ensure_started() -> None:
    context.ensure_initialized()


def multi_worker_strategy() -> tf.distribute.Strategy:
    """From TF_CONFIG, without TensorFlow's heartbeats: they abort a job whose worker was only paused."""
    context.context().configure_coordination_service("")
    with patched((CollectiveAllReduceExtended, "_start_check_health_thread", lambda *_: None)):
        return tf.distribute.MultiWorkerMirroredStrategy()


def seed_eager_draws(next_seed: Callable[[], int | None]) -> None:
    """Let `next_seed` seed the shuffles and draws that the script leaves unseeded, outside any graph.

    A global seed would not do: it makes a map function repeat its draws in every epoch.
    """

    def get_seed(original: Callable[..., Any], op_seed: Any) -> Any:
        seeds = original(op_seed)
        if seeds[0] is None and tf.executing_eagerly() and (seed := next_seed()) is not None:
            return original(seed)
        return seeds

    patch(random_seed, "get_seed", get_seed)


def outline(dataset: tf.data.Dataset) -> list[Any]:
    """Tells one plan for a pipeline from another."""
    parts = dataset._parts if type(dataset) is datasets.Built else None
    settings = parts and [parts.op, sorted(parts.arguments), sorted(parts.functions)]
    shapes = str(datasets.flat_specs(dataset.element_spec))
    return [type(dataset).__name__, shapes, settings, [outline(source) for source in dataset._inputs()]]


def on_the_service(dataset: tf.data.Dataset, dispatcher: str) -> tf.data.Dataset:
    """The public function would notice the end of each epoch up to a second late."""
    policy = tf.data.experimental.service.ShardingPolicy.DYNAMIC
    return dataset.apply(
        data_service_ops._distribute(
            policy, f"grpc://{dispatcher}", task_refresh_interval_hint_ms=50, compression=None
        )
    )

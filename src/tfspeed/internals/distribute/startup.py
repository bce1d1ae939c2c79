"""Control how TensorFlow starts in a worker: its servers, its strategy and its seeds."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import tensorflow_server_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.experimental.ops import data_service_ops
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

from tfspeed.internals.distribute import loopback
from tfspeed.internals.patches import patch, patched
from tfspeed.refusal import Refusal


def before_start(callback: Callable[[bool], None]) -> None:
    """Call back after the script has configured TensorFlow, and before its first op.

    The callback is told whether it is the script's own multi-worker strategy that starts it.
    """

    def starting(original: Callable[..., None], runtime: Any) -> None:
        undo.close()
        callback(runtime._collective_ops_server_def is not None)
        original(runtime)

    def joining(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # The strategy notes the visible GPUs for its server before it starts TensorFlow.
        undo.close()
        callback(True)
        original(*args, **kwargs)

    undo = contextlib.ExitStack()
    undo.callback(patch(context.Context, "ensure_initialized", starting))
    undo.callback(patch(CollectiveAllReduceExtended, "_initialize_multi_worker", joining))


def confine_servers(applies: Callable[[int], bool], as_error: Callable[[str], BaseException]) -> None:
    """Keep a multi-worker strategy to the loopback address, if that `applies` to its number of tasks."""

    def enable(original: Callable[..., None], handle: Any, serialized: bytes) -> None:
        server = tensorflow_server_pb2.ServerDef.FromString(serialized)
        if not applies(sum(len(job.tasks) for job in server.cluster.job)):
            return original(handle, serialized)
        for job in server.cluster.job:
            for number, address in list(job.tasks.items()):
                job.tasks[number] = f"127.0.0.1:{address.rpartition(':')[2]}"
        try:
            with loopback.confined():
                return original(handle, server.SerializeToString())
        except Refusal as refusal:
            raise as_error(refusal.reason) from None

    patch(pywrap_tfe, "TFE_EnableCollectiveOps", enable)


def ensure_started() -> None:
    context.ensure_initialized()


def multi_worker_strategy(shares_gpus: bool) -> tf.distribute.Strategy:
    """Make the strategy of TF_CONFIG, without the heartbeats that abort a job whose worker was paused."""
    context.context().configure_coordination_service("")
    with patched((CollectiveAllReduceExtended, "_start_check_health_thread", lambda *_: None)):
        kinds = tf.distribute.experimental.CommunicationImplementation
        # NCCL refuses two ranks on one GPU.
        kind = kinds.RING if shares_gpus else kinds.AUTO
        options = tf.distribute.experimental.CommunicationOptions(implementation=kind)
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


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


def read_from_service(dataset: tf.data.Dataset, dispatcher: str) -> tf.data.Dataset:
    """Read a dataset from the tf.data service. The public function ends each epoch up to a second late."""
    policy = tf.data.experimental.service.ShardingPolicy.DYNAMIC
    return dataset.apply(
        data_service_ops._distribute(
            policy, f"grpc://{dispatcher}", task_refresh_interval_hint_ms=50, compression=None
        )
    )

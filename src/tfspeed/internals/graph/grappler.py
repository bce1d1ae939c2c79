"""Run TensorFlow's graph optimizer on a graph, with the settings that tf.data uses for its functions."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2, rewriter_config_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef

_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


def config_of_tf_data() -> Any:
    """Return the settings with which tf.data runs Grappler."""
    # Elsewhere Grappler also folds constants, and then multiplies by a divisor's reciprocal.
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.constant_folding = options.layout_optimizer = rewriter_config_pb2.RewriterConfig.OFF
    return config


def config_of_a_call() -> bytes:
    """Return the settings with which a function's call is optimized as a map's function would be."""
    config = config_of_tf_data()
    config.allow_soft_placement = True
    return bytes(config.SerializeToString())


def optimized(graph: GraphDef, fetches: Sequence[str]) -> GraphDef:
    """Return Grappler's form of a graph. The nodes named in `fetches` keep their names and values."""
    item = tf.compat.v1.MetaGraphDef(graph_def=graph)
    item.graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    for node in item.graph_def.node:
        node.device = _CPU
    item.collection_def["train_op"].node_list.value.extend(fetches)
    config = config_of_tf_data()
    # A part of a function must be treated as the whole would be, and the smallest have nothing to change.
    config.graph_options.rewrite_options.min_graph_nodes = -1
    return tf_optimizer.OptimizeGraph(config, item, verbose=False, cluster=_described_cpu())


@functools.cache
def _described_cpu() -> Any:
    """Return a cluster that is only described. The default one starts a session, and takes a GPU's memory."""
    properties = device_properties_pb2.DeviceProperties(type="CPU", num_cores=1, frequency=1000)
    return cluster.Cluster(devices=[device_properties_pb2.NamedDevice(name=_CPU, properties=properties)])

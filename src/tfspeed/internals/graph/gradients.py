"""Tell from its traces whether a tf.function trains. Imports no TensorFlow."""

from typing import Any

_WRITES = ("AssignAdd", "AssignSub", "AssignVariable", "ResourceApply", "ResourceScatter", "ResourceSparse")


def trains(function: Any) -> bool:
    """Return whether a trace of the function takes a gradient and writes a variable, at any depth."""
    for trace in function._function_cache.values():
        whole = trace.graph.as_graph_def()
        nodes = [*whole.node, *(node for inner in whole.library.function for node in inner.node_def)]
        if any("gradient_tape/" in n.name for n in nodes) and any(n.op.startswith(_WRITES) for n in nodes):
            return True
    return False

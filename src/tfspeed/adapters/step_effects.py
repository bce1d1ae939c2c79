"""Tell whether a step can be taken for a trial and then undone. What is not listed as safe is not."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal

# Of the ops that TensorFlow flags as stateful, these change nothing but variables and their own draws.
_REPEATABLE = (
    families.VARIABLE_READS
    | families.VARIABLE_WRITES
    | families.TABLE_READS
    | families.DRAWS
    | families.CHECKS
    | families.CALLS
    | families.BRANCHES
    | families.LOOPS
    | families.names("StatelessRandomGetAlg CudnnRNN CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV3")
)
_UPDATES = ("ResourceApply", "ResourceSparseApply", "ResourceScatter")
# What these change ends with the process. Summaries go to a file that it has made.
_IN_PROCESS = families.PYTHON | families.names(
    "Timestamp FractionalMaxPool FractionalAvgPool WriteSummary WriteScalarSummary WriteHistogramSummary "
    "WriteImageSummary WriteAudioSummary FlushSummaryWriter ReadFile"
)
_OF_HELD_DATA = ("Iterator", "LookupTable", "Queue")
_LIBRARIES = ("torch.", "keras.", "tensorflow.")


def nodes_of(graph: tf.Graph) -> list[tuple[str, Any]]:
    """Return the graph's nodes, each with the name of the inner function that holds it, if any."""
    whole = graph.as_graph_def()
    inner = ((function.signature.name, n) for function in whole.library.function for n in function.node_def)
    return [*(("", node) for node in whole.node), *inner]


def seeds(nodes: Iterable[Any]) -> list[int]:
    """Return the seed of each draw whose kernel holds its place in a stream. It is 0 if there is none."""
    return [node.attr["seed"].i or node.attr["seed2"].i for node in nodes if node.op in families.DRAWS]


def is_repeatable(node: Any) -> bool:
    """Return whether restoring the variables undoes the node. Seeded draws are checked elsewhere."""
    if node.op in _REPEATABLE or node.op.startswith(_UPDATES):
        return True
    # Some ops that are not flagged draw from a stream of their own, or call Python.
    hides_state = "seed" in node.attr or node.op in families.PYTHON
    return hasattr(tf.raw_ops, node.op) and not graphs.is_stateful(node.op) and not hides_state


def require_repeatable(nodes: list[tuple[str, Any]]) -> None:
    """Raise Refusal unless restoring the variables undoes all the nodes."""
    _require(is_repeatable, nodes)


def require_harmless(nodes: list[tuple[str, Any]], borrowed: bool) -> None:
    """Raise Refusal if steps that the user has asked for would leave anything behind. They may print.

    Unless the model is `borrowed`, the process ends with the trials.
    """

    def is_harmless(node: Any) -> bool:
        if node.op == "PrintV2":
            return not node.attr["output_stream"].s.startswith(b"file://")
        return is_repeatable(node) or (not borrowed and _stays_in_process(node.op))

    _require(is_harmless, nodes)


def _stays_in_process(op: str) -> bool:
    return op in _IN_PROCESS or op.startswith(_OF_HELD_DATA) or not graphs.is_stateful(op)


def _require(is_safe: Callable[[Any], bool], nodes: list[tuple[str, Any]]) -> None:
    if op := next((node.op for _, node in nodes if not is_safe(node)), None):
        what = "calls Python" if op in families.PYTHON else f"has the op {op}"
        raise Refusal("side-effects", f"the step {what}, whose effects a trial could not undo")


def require_only_keras(parts: Any) -> None:
    """Raise Refusal unless all the code is Keras's own. This is for eager steps, which show no ops."""
    for code in _code_in(parts, set()):
        if not str(getattr(code, "__module__", None)).startswith(_LIBRARIES):
            name = getattr(code, "__name__", type(code).__name__)
            raise Refusal("side-effects", f"an eager step runs {name}, whose effect could not be undone")


def _code_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    is_part = isinstance(value, keras.Layer | keras.Metric | keras.Loss | keras.Optimizer)
    if is_part or callable(value):
        yield value
    held = vars(value) if is_part else value
    if isinstance(held, dict | list | tuple):
        for inner in list(held.values() if isinstance(held, dict) else held):
            yield from _code_in(inner, seen)

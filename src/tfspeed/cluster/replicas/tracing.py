"""Trace a model's step in two ways: on one device as Keras runs it, and split among the replicas."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfspeed.adapters.step_effects import is_repeatable, nodes_of
from tfspeed.cluster.job import Refused
from tfspeed.cluster.replicas.combining import ReplicaShare
from tfspeed.cluster.replicas.devices import Replicas
from tfspeed.compiler.ir import families
from tfspeed.diagnosis import live_objects
from tfspeed.internals.distribute import distribute_step
from tfspeed.internals.keras import output_losses
from tfspeed.internals.keras.keras_models import overridden
from tfspeed.training.step.single_step import graph_function
from tfspeed.training.step.transforms import StepTransform, transformed


class Results(NamedTuple):
    outputs: Any  # logs, or predictions
    gradients: Sequence[Any]
    same_draws: Any = True


@dataclass(frozen=True)
class TracedStep:
    """Holds the step as traced for one device, with the variables and metrics that it uses."""

    spec: Any
    whole: Callable[[Any], Results]
    variables: Sequence[tf.Variable]  # in the same order on every worker
    owners: dict[int, Any]  # by a variable's id, the Keras variable around it
    metrics: Sequence[Any]
    is_half_precision: bool
    unrepeatable_ops: frozenset[str]  # the types whose effects a restore of the variables does not undo

    @property
    def graph(self) -> tf.Graph:
        return self.whole.graph  # type: ignore[attr-defined]

    def name(self, variable: tf.Variable) -> str:
        return (
            self.owners[id(variable)].path if id(variable) in self.owners else variable.name.partition(":")[0]
        )


def trace_whole(model: Any, step: Callable[[Any], Any], spec: Any) -> TracedStep:
    """Trace the step for one device. This builds the model, metrics and optimizers in Keras's order."""

    def whole(batch: Any) -> Results:
        gradients: list[Any] = []
        with distribute_step.recording_gradients(gradients):
            return Results(step(batch), gradients)

    function = graph_function(whole).get_concrete_function(spec)
    by_handle = {id(variable.handle): variable for variable in function.graph.variables}
    used = [by_handle[id(handle)] for handle in function.captured_inputs if id(handle) in by_handle]
    held = filter(lambda value: value is not None, map(distribute_step.value_of, model.variables))
    variables = {id(variable): variable for variable in (*held, *used)}
    # A custom step may use optimizers and metrics that its model does not hold.
    wrappers, metrics = live_objects.instances(keras.Variable), live_objects.instances(keras.metrics.Metric)
    owners = {key: w for w in wrappers if (key := id(distribute_step.value_of(w))) in variables}
    metrics = [m for m in metrics if any(id(distribute_step.value_of(v)) in variables for v in m.variables)]
    nodes = [node for _, node in nodes_of(function.graph)]
    halves = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
    half = any(node.op == "Cast" and node.attr["DstT"].type in halves for node in nodes)
    unrepeatable = frozenset(
        node.op for node in nodes if node.op in families.DRAWS or not is_repeatable(node)
    )
    return TracedStep(spec, function, list(variables.values()), owners, metrics, half, unrepeatable)


def trace_split(
    model: Any,
    kind: str,
    transforms: Sequence[StepTransform],
    traced: TracedStep,
    replicas: Replicas,
    usual_rows: int,
) -> Callable[[Sequence[Any], tf.Tensor], Sequence[Results]]:
    """Trace the step for all replicas. It takes a part for each local device, and all the parts' bounds."""
    copies = [
        (traced.owners[id(variable)], replicas.on_each_device(variable))
        for variable in traced.variables
        if id(variable) in traced.owners
    ]
    counted = {id(variable) for metric in traced.metrics for variable in metric.variables}
    totals = [owner for owner, _ in copies if id(owner) in counted and owner.aggregation == "sum"]
    state = distribute_step.thread_state()
    origins: dict[int, tuple[Any, Any, int]] = {}

    def split(parts: Sequence[Any], bounds: tf.Tensor) -> Sequence[Results]:
        results: dict[int, Results] = {}

        def replica(number: int) -> None:
            local = number - replicas.first
            device = distribute_step.OneDevice(model, [(owner, each[local]) for owner, each in copies], state)
            start, stop = bounds[number], bounds[number + 1]
            part = ReplicaShare(number, replicas.count, start, stop - start, bounds[-1], device.meet)
            with device.entered():
                before = [tf.identity(total.value) for total in totals]
                with distribute_step.combining(part):
                    outputs = getattr(model, f"{kind}_step")(parts[local])
                if kind != "predict":
                    outputs = _logs_of_the_batch(outputs, part, totals, before, origins)
            results[local] = Results(outputs, [] if local else part.applied, part.same_draws)

        strategy = replicas.strategy
        numbers = strategy.experimental_distribute_values_from_function(
            lambda at: at.replica_id_in_sync_group
        )
        # A change alters the model for a while, which the replicas' threads could not each do and undo.
        with output_losses.weighted(
            model, lambda: output_losses.weight_of(bounds[-1], usual_rows) * distribute_step.share()
        ):
            transformed(lambda _: strategy.run(replica, (numbers,)), transforms)(parts[0])
        return [results[local] for local in range(len(parts))]

    try:
        with distribute_step.redirecting_batch_work(), _noting_results(traced.metrics, origins):
            bounds = tf.TensorSpec([replicas.count + 1], tf.int32)
            function = graph_function(split).get_concrete_function(
                [traced.spec] * len(replicas.devices), bounds
            )
    finally:
        distribute_step.point_at([(owner, each[0]) for owner, each in copies])
    if len(replicas.devices) > 1:
        _refuse_shared_writes(traced, function)
    return function


@contextlib.contextmanager
def _noting_results(metrics: Sequence[Any], origins: dict[int, tuple[Any, Any, int]]) -> Iterator[None]:
    """Note each tensor that a metric's `result` returns, with the metric and its place in the result."""

    def noting(metric: Any) -> Callable[[], Any]:
        def result() -> Any:
            values = type(metric).result(metric)
            for position, value in enumerate(tf.nest.flatten(values)):
                origins.setdefault(id(value), (value, metric, position))
            return values

        return result

    with contextlib.ExitStack() as stack:
        for metric in metrics:
            stack.enter_context(overridden(metric, result=noting(metric)))
        yield


def _logs_of_the_batch(
    logs: Any,
    part: ReplicaShare,
    totals: Sequence[Any],
    before: Sequence[Any],
    origins: dict[int, tuple[Any, Any, int]],
) -> Any:
    """Give every replica's metrics the counts of all. A log that comes from no metric is taken for a mean."""
    leaves = tf.nest.flatten(logs)
    means = [
        position
        for position, leaf in enumerate(leaves)
        if id(leaf) not in origins and isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating
    ]
    means = [position for position in means if leaves[position].shape.is_fully_defined()]
    added = [total.value - old for total, old in zip(totals, before, strict=True)]
    sums = part.sum([*added, *(part.weighted(leaves[position]) for position in means)])
    for total, old, new in zip(totals, before, sums, strict=False):
        total.assign(old + new)
    for position, leaf in enumerate(leaves):
        if id(leaf) in origins:
            _, metric, place = origins[id(leaf)]
            leaves[position] = tf.nest.flatten(metric.result())[place]
    for position, mean in zip(means, sums[len(totals) :], strict=True):
        leaves[position] = mean
    return tf.nest.pack_sequence_as(logs, leaves)


def _refuse_shared_writes(traced: TracedStep, function: Any) -> None:
    bare = {id(v.handle): v for v in traced.variables if id(v) not in traced.owners}
    for handle, placeholder in function.graph.captures:
        writes = (op.type.startswith(("Assign", "ResourceScatter", "Rng")) for op in placeholder.consumers())
        if id(handle) in bare and any(writes):
            raise Refused(
                f"the step writes to {traced.name(bare[id(handle)])}, a tf.Variable that Keras does not "
                "hold, so it cannot be copied to each device. Make it with add_weight or keras.Variable."
            )

"""Trace a model's step in two ways: on one device as Keras runs it, and split among the replicas."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfspeed.adapters.step_effects import is_repeatable, nodes_of
from tfspeed.cluster.job import Refused
from tfspeed.cluster.replicas.devices import Replicas
from tfspeed.compiler.ir import families
from tfspeed.diagnosis import live_objects
from tfspeed.internals.distribute import replica_step
from tfspeed.internals.keras import output_losses
from tfspeed.internals.keras.keras_models import overridden
from tfspeed.training.step.single_step import StepTransform, graph_function, transformed

_Origins = dict[int, tuple[Any, Any, int]]  # by a tensor's id: it, its metric, and its place in the result


def _add_up(strategy: tf.distribute.Strategy, *values: Any) -> Any:
    return [strategy.extended.reduce_to(tf.distribute.ReduceOp.SUM, value, value) for value in values]


def _has_rows(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and bool(value.shape.rank) and value.shape[0] is None


@dataclass
class ReplicaShare:
    """Stands for one replica's rows of a batch while its step is traced, and combines them with the others'.

    Each replica works out the mean loss of its own rows. The batch's loss is the sum of these, each weighted
    by the replica's share of the rows, and so is its gradient.
    """

    number: int
    replicas: int
    start: tf.Tensor
    rows: tf.Tensor
    total: tf.Tensor
    meet: Callable[..., Any]
    share: Any = field(init=False)
    applied: list[Any] = field(default_factory=list)  # the whole batch's gradients
    same_draws: Any = True  # as on one device

    def __post_init__(self) -> None:
        self.share = tf.cast(self.rows / self.total, tf.float32)
        self._graph = tf.compat.v1.get_default_graph()

    def sum(self, values: Sequence[Any]) -> list[Any]:
        """Sum each value over all replicas. Values travel joined, as a message costs more than a copy."""
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise Refused(
                "the step has an optimizer, a batch normalization or a batch-wide loss inside a tf.cond or a "
                "loop, where replicas cannot meet."
            )
        groups: dict[tf.DType, list[int]] = {}
        for position, value in enumerate(values):
            if isinstance(value, tf.Tensor):
                exact = value.dtype.is_floating and value.dtype != tf.float64
                groups.setdefault(tf.float32 if exact else tf.float64, []).append(position)
        sparse = [position for position, value in enumerate(values) if isinstance(value, tf.IndexedSlices)]
        joined = [
            tf.concat([tf.cast(tf.reshape(values[position], [-1]), dtype) for position in group], 0)
            for dtype, group in groups.items()
        ]
        sent = [*joined, *(values[position] for position in sparse)]
        sums, results = self.meet(_add_up, *sent) if sent else [], list(values)
        for group, total in zip(groups.values(), sums, strict=False):
            sizes = tf.stack([tf.size(values[position]) for position in group])
            pieces = tf.split(total, sizes, num=len(group))
            for position, piece in zip(group, pieces, strict=True):
                own = values[position]
                piece = tf.reshape(tf.cast(piece, own.dtype), tf.shape(own))
                results[position] = tf.ensure_shape(piece, own.shape)
        for position, total in zip(sparse, sums[len(groups) :], strict=True):
            results[position] = total
        return results

    def weighted(self, value: Any) -> Any:
        if isinstance(value, tf.IndexedSlices):
            return tf.IndexedSlices(self.weighted(value.values), value.indices, value.dense_shape)
        return value * tf.cast(self.share, value.dtype)

    def gradients(self, gradients: Sequence[Any]) -> list[Any]:
        whole = self.sum([None if gradient is None else self.weighted(gradient) for gradient in gradients])
        self.applied += [gradient for gradient in whole if gradient is not None]
        return whole

    def moments(self, mean: Any, variance: Any, count: Any) -> tuple[Any, Any]:
        """Return the batch's mean and variance."""
        # Combining each replica's own loses less precision than sums of squares would.
        own = tf.stack([mean, variance, tf.cast(count, mean.dtype) + tf.zeros_like(mean)])
        slots = tf.one_hot(self.number, self.replicas, dtype=own.dtype)

        @tf.custom_gradient
        def shared(value: tf.Tensor) -> Any:
            def backward(upstream: tf.Tensor) -> tf.Tensor:
                return self.sum([self.weighted(upstream)])[0] / tf.cast(self.share, upstream.dtype)

            return self.sum([value])[0], backward

        means, variances, counts = tf.unstack(shared(tf.tensordot(slots, own, 0)), axis=1)
        weights = tf.stop_gradient(tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 0)))
        mean = tf.reduce_sum(weights * means, 0)
        return mean, tf.reduce_sum(weights * (variances + tf.square(means - mean)), 0)

    def whole(self, tensors: Sequence[Any]) -> list[Any]:
        """Gather every replica's rows of each tensor. All go on to compute the same from them."""
        positions = [position for position, tensor in enumerate(tensors) if _has_rows(tensor)]
        if not positions or any(isinstance(t, tf.RaggedTensor | tf.SparseTensor) for t in tensors):
            return list(tensors)
        own = [tensors[position] for position in positions]
        slot = tf.one_hot(self.number, self.replicas, dtype=tf.int32)
        lengths = self.sum([slot * tf.shape(t)[0] for t in own])
        starts = [tf.reduce_sum(each[: self.number]) for each in lengths]
        padded = [
            tf.pad(t, [[start, tf.reduce_sum(each[self.number + 1 :])], *[[0, 0]] * (t.shape.rank - 1)])
            for t, start, each in zip(own, starts, lengths, strict=True)
        ]
        results = list(tensors)
        for position, part, start, whole in zip(positions, own, starts, self.sum(padded), strict=True):
            results[position] = self._through(part, tf.stop_gradient(whole), start)
        return results

    def _through(self, part: tf.Tensor, whole: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def spliced(part: tf.Tensor, whole: tf.Tensor) -> Any:
            def backward(upstream: tf.Tensor) -> Any:
                own = tf.convert_to_tensor(upstream)[start : start + tf.shape(part)[0]]
                return own / tf.cast(self.share, own.dtype), None

            return tf.identity(whole), backward

        return spliced(part, whole) if part.dtype.is_floating else whole

    def draw(self, shape: tf.Tensor, draw: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Return this replica's rows of what one device would draw for the batch."""
        wanted = tf.cast(shape[0], tf.int32)
        each, by_row = wanted // self.rows, tf.equal(wanted % self.rows, 0)
        start = tf.where(by_row, each * self.start, wanted * self.number)
        total = tf.where(by_row, each * self.total, wanted * self.replicas)
        if tf.compat.v1.get_default_graph() is self._graph:
            # Several for each row could be laid out in more than one way. They are still independent.
            self.same_draws = tf.logical_and(self.same_draws, tf.equal(wanted, self.rows))
        return draw(tf.concat([[tf.cast(total, shape.dtype)], shape[1:]], 0))[start : start + wanted]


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
        owner = self.owners.get(id(variable))
        return variable.name.partition(":")[0] if owner is None else owner.path


def trace_whole(model: Any, step: Callable[[Any], Any], spec: Any) -> TracedStep:
    """Trace the step for one device. This builds the model, metrics and optimizers in Keras's order."""

    def whole(batch: Any) -> Results:
        gradients: list[Any] = []
        with replica_step.recording_gradients(gradients):
            return Results(step(batch), gradients)

    function = graph_function(whole).get_concrete_function(spec)
    by_handle = {id(variable.handle): variable for variable in function.graph.variables}
    used = [by_handle[id(handle)] for handle in function.captured_inputs if id(handle) in by_handle]
    held = filter(lambda value: value is not None, map(replica_step.value_of, model.variables))
    variables = {id(variable): variable for variable in (*held, *used)}
    # A custom step may use optimizers and metrics that its model does not hold.
    found = live_objects.instances(keras.Variable, keras.metrics.Metric)
    wrappers = [each for each in found if isinstance(each, keras.Variable)]
    metrics = [each for each in found if isinstance(each, keras.metrics.Metric)]
    owners = {key: w for w in wrappers if (key := id(replica_step.value_of(w))) in variables}
    metrics = [m for m in metrics if any(id(replica_step.value_of(v)) in variables for v in m.variables)]
    nodes = [node for _, node in nodes_of(function.graph)]
    halves = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
    half = any(node.op == "Cast" and node.attr["DstT"].type in halves for node in nodes)
    unrepeatable = frozenset(n.op for n in nodes if n.op in families.DRAWS or not is_repeatable(n))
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
    state = replica_step.thread_state()
    origins: _Origins = {}

    def split(parts: Sequence[Any], bounds: tf.Tensor) -> Sequence[Results]:
        results: dict[int, Results] = {}

        def replica(number: int) -> None:
            local = number - replicas.first
            device = replica_step.OneDevice(model, [(owner, each[local]) for owner, each in copies], state)
            start, stop = bounds[number], bounds[number + 1]
            part = ReplicaShare(number, replicas.count, start, stop - start, bounds[-1], device.meet)
            with device.entered():
                before = [tf.identity(total.value) for total in totals]
                with replica_step.combining(part):
                    outputs = getattr(model, f"{kind}_step")(parts[local])
                if kind != "predict":
                    outputs = _logs_of_the_batch(outputs, part, totals, before, origins)
            results[local] = Results(outputs, [] if local else part.applied, part.same_draws)

        strategy = replicas.strategy
        numbers = strategy.experimental_distribute_values_from_function(
            lambda at: at.replica_id_in_sync_group
        )
        # A transform alters the model for a while, which the replicas' threads could not each do and undo.
        with output_losses.weighted(
            model, lambda: output_losses.weight_of(bounds[-1], usual_rows) * replica_step.share()
        ):
            transformed(lambda _: strategy.run(replica, (numbers,)), transforms)(parts[0])
        return [results[local] for local in range(len(parts))]

    try:
        with replica_step.redirecting_batch_work(), _noting_results(traced.metrics, origins):
            bounds = tf.TensorSpec([replicas.count + 1], tf.int32)
            specs = [traced.spec] * len(replicas.devices)
            function = graph_function(split).get_concrete_function(specs, bounds)
    finally:
        replica_step.point_at([(owner, each[0]) for owner, each in copies])
    if len(replicas.devices) > 1:
        _refuse_shared_writes(traced, function)
    return function


@contextlib.contextmanager
def _noting_results(metrics: Sequence[Any], origins: _Origins) -> Iterator[None]:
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
    logs: Any, part: ReplicaShare, totals: Sequence[Any], before: Sequence[Any], origins: _Origins
) -> Any:
    """Give every replica's metrics the counts of all. A log that comes from no metric is taken for a mean."""
    leaves = tf.nest.flatten(logs)
    floats = [n for n, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]
    means = [n for n in floats if id(leaves[n]) not in origins and leaves[n].shape.is_fully_defined()]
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

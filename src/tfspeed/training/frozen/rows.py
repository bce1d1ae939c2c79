"""Find the ops of a traced step that treat each example on its own. Imports no framework.

The analysis is of ops, not of layers. So it sees what the script's own layers, `call` and `train_step` really
do: whether a dropout is active, which statistics a normalization uses, and who reads a mask.
"""

import enum
import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

Tensor: TypeAlias = Any  # a value of the framework's graph


class Dependence(enum.Flag):
    """Tells what a tensor follows from."""

    CONSTANT = 0
    WEIGHTS = enum.auto()  # frozen ones
    BATCH = enum.auto()  # the numbers in the batch
    SIZE = enum.auto()  # the number of examples in it
    SEEDS = enum.auto()  # of random layers
    LATE = enum.auto()  # anything that only the step itself may work out, such as a weight that it trains
    ROWS = enum.auto()  # it is a part of the batch, or the result of a row op


FEATURES = Dependence.WEIGHTS | Dependence.BATCH | Dependence.ROWS


@dataclass(frozen=True, eq=False)
class Node:
    """Stands for one op of either framework."""

    op: Any
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origin: Dependence = Dependence.CONSTANT  # what it reads besides its inputs
    asks_shape: bool = False  # of its one input, and reads none of its numbers
    must_run: bool = False
    layer: str = ""


class RowRule(NamedTuple):
    """Says that row n of each result follows from row n of some operands, in the same way for each n."""

    rows: Sequence[int]  # the positions of those operands. All others must be the same in every step.
    unused: Sequence[int] = ()  # the operands that only repeat the shape of the result
    flops: float = 0  # for each example


class OpRules(Protocol):
    def rule(self, node: Node, is_fixed: Sequence[bool]) -> RowRule | None:
        """Return the node's rule, if it is listed. `is_fixed` tells the operands that never change."""

    def row_bytes(self, tensor: Any) -> int | None:
        """Return the size of each example's share, if the tensor may have one of a fixed shape for each."""

    def is_stacked(self, tensor: Any) -> bool:
        """Return whether those shares are the rows of its first axis. A row op may arrange them otherwise."""

    def is_boolean(self, tensor: Any) -> bool: ...


@dataclass(frozen=True)
class RowAnalysis:
    nodes: Sequence[Node]
    origins: Mapping[Tensor, Dependence]
    rules: Mapping[Node, RowRule]  # of the row ops

    def origin(self, tensor: Tensor) -> Dependence:
        return self.origins.get(tensor, Dependence.CONSTANT)

    def operands(self, node: Node) -> list[Tensor]:
        """Return what the node needs once it has been rewritten for any number of rows."""
        unused = self.rules[node].unused if node in self.rules else ()
        return [tensor for position, tensor in enumerate(node.inputs) if position not in unused]

    def entries(self, nodes: Collection[Node]) -> list[Tensor]:
        """Return the tensors with rows that these row ops take from outside."""
        made = {tensor for node in nodes for tensor in node.outputs}
        taken = (node.inputs[position] for node in nodes for position in self.rules[node].rows)
        return [tensor for tensor in dict.fromkeys(taken) if tensor not in made]

    def row_ops_for(self, results: Iterable[Tensor]) -> list[Node]:
        """Return the row ops that lead to `results` with no other op in between."""
        needed, found = set(results), []
        for node in reversed(self.nodes):
            if node in self.rules and not needed.isdisjoint(node.outputs):
                found.append(node)
                needed.update(node.inputs[position] for position in self.rules[node].rows)
        return found[::-1]

    def with_fixed_operands(self, nodes: Collection[Node]) -> list[Node]:
        """Return the row ops, and among them the nodes that work out their other operands."""
        wanted = [
            tensor
            for node in nodes
            for position, tensor in enumerate(node.inputs)
            if position not in (*self.rules[node].rows, *self.rules[node].unused)
        ]
        chosen = {*nodes, *needed_for(self.nodes, wanted)}
        return [node for node in self.nodes if node in chosen]


def needed_for(
    nodes: Sequence[Node],
    results: Iterable[Tensor],
    given: Collection[Tensor] = (),
    of_known_shape: Collection[Tensor] = (),
    with_effects: bool = False,
) -> list[Node]:
    """Return the nodes that work out `results` from `given`, and `with_effects` all that must run."""
    needed, found = {tensor for tensor in results if tensor not in given}, []
    for node in reversed(nodes):
        if (with_effects and node.must_run) or not needed.isdisjoint(node.outputs):
            found.append(node)
            if not (node.asks_shape and node.inputs[0] in of_known_shape):
                needed.update(tensor for tensor in node.inputs if tensor not in given)
    return found[::-1]


def analyse_rows(nodes: Sequence[Node], inputs: Mapping[Tensor, Dependence], ops: OpRules) -> RowAnalysis:
    """Find the row ops among nodes that are in the order in which they run.

    A row op may take rows from any op that needs no trained weight, even one that mixes examples. Such rows
    are worked out in every step, and are part of the key under which an example's features are kept.
    """
    origins, rules = dict(inputs), {}
    for node in nodes:
        given = [origins.get(tensor, Dependence.CONSTANT) for tensor in node.inputs]
        if node.asks_shape and Dependence.ROWS in given[0]:
            origin = Dependence.SIZE
        elif (rule := _rule_that_holds(node, given, ops)) is not None:
            rules[node] = rule
            used = (each for position, each in enumerate(given) if position not in rule.unused)
            origin = _joined(used) | node.origin | Dependence.ROWS
        else:
            origin = (_joined(given) | node.origin) & ~Dependence.ROWS
            if Dependence.BATCH in origin and Dependence.WEIGHTS in origin:
                origin |= Dependence.LATE  # To work it out ahead would be to run frozen layers in every step.
        origins.update(dict.fromkeys(node.outputs, origin))
    return RowAnalysis(nodes, origins, rules)


def _rule_that_holds(node: Node, given: Sequence[Dependence], ops: OpRules) -> RowRule | None:
    if node.origin not in Dependence.WEIGHTS or not any(Dependence.BATCH in each for each in given):
        return None
    is_fixed = [each in Dependence.WEIGHTS for each in given]
    if (rule := ops.rule(node, is_fixed)) is None or not all(map(ops.row_bytes, node.outputs)):
        return None
    if not all(fixed or position in (*rule.rows, *rule.unused) for position, fixed in enumerate(is_fixed)):
        return None
    rows = [(node.inputs[position], given[position]) for position in rule.rows]
    of_rows = _joined(origin for _, origin in rows)
    if Dependence.LATE in of_rows or Dependence.BATCH not in of_rows:
        return None
    for tensor, origin in rows:
        if not (size := ops.row_bytes(tensor)) or not (Dependence.ROWS in origin or ops.is_stacked(tensor)):
            return None
        # A draw may only choose between two forms of the input, as a flip does.
        is_a_choice = size == 1 and ops.is_boolean(tensor) and Dependence.WEIGHTS not in of_rows
        if Dependence.SEEDS in origin and Dependence.ROWS not in origin and not is_a_choice:
            return None
    return rule


def _joined(origins: Iterable[Dependence]) -> Dependence:
    return functools.reduce(operator.or_, origins, Dependence.CONSTANT)

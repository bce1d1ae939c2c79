"""Choose where a step is cut, and estimate whether that pays. Imports no framework.

    batch, seeds -> prelude -> entries -> frozen part -> | keep | -> rest

The prelude only reads. The rest is the whole step, less what it no longer needs, and it alone writes.
"""

import collections
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tfspeed.machine import cpu
from tfspeed.refusal import Refusal
from tfspeed.report import units
from tfspeed.training.frozen.rows import FEATURES, Dependence, Node, OpRules, RowAnalysis, Tensor, needed_for

_MOST_CHOICES = 2  # draws with two outcomes each
_KEPT_BYTES_A_SECOND = 3e9  # to gather features and hand them to a step
TOO_CHEAP = Refusal(
    "cheap-layers", "the frozen layers before any random or trained one cost too little to be worth caching"
)


@dataclass(frozen=True)
class DeviceSpeeds:
    """Holds rough speeds of a device. Only a gain of several times is acted on."""

    flops: float
    bytes: float
    op_seconds: float
    bus_bytes: float = math.inf

    @classmethod
    def of(cls, is_accelerator: bool) -> "DeviceSpeeds":
        return cls(3e13, 1e12, 5e-6, 8e9) if is_accelerator else cls(2.5e10 * cpu.usable_cores(), 8e9, 5e-6)


@dataclass(frozen=True)
class FrozenCut:
    analysis: RowAnalysis
    row_ops: Sequence[Node]
    entries: Sequence[Tensor]
    kept: Sequence[Tensor]
    seconds: float  # that the frozen part takes for each example, less the handling of its results

    @property
    def refusal(self) -> Refusal:
        """What to tell the user if the cut saves too little."""
        return _why_not_more(self.analysis)

    @property
    def frozen(self) -> list[Node]:
        return self.analysis.with_fixed_operands(self.row_ops)

    def of_known_shape(self, batch: Collection[Tensor]) -> set[Tensor]:
        """Return the tensors whose shape follows from the number of examples."""
        inside = (tensor for node in self.row_ops for tensor in node.outputs)
        return {*inside, *(tensor for tensor in self.entries if tensor in batch)}

    def prelude(self, batch: Collection[Tensor]) -> list[Node]:
        """Return the nodes that work out the entries which are not parts of the batch."""
        return needed_for(self.analysis.nodes, self.entries, (), self.of_known_shape(batch))

    def rest(self, batch: Collection[Tensor], results: Sequence[Tensor]) -> list[Node]:
        known = self.of_known_shape(batch)
        return needed_for(self.analysis.nodes, results, set(self.kept), known, with_effects=True)


def choose_cut(
    analysis: RowAnalysis,
    results: Sequence[Tensor],
    ops: OpRules,
    speeds: DeviceSpeeds,
    rows: int,
    room: float,
) -> FrozenCut:
    """Return the cut that saves most time with `room` bytes for each example, or raise Refusal."""
    readers = collections.defaultdict[Tensor, list[Node | None]](list, {tensor: [None] for tensor in results})
    for node in analysis.nodes:
        for tensor in () if node.asks_shape else node.inputs:
            readers[tensor].append(node)

    def size(tensors: Collection[Tensor]) -> int:
        return sum(ops.row_bytes(tensor) or 0 for tensor in tensors)

    def seconds(node: Node) -> float:
        computing = analysis.rules[node].flops / speeds.flops + size(node.outputs) / speeds.bytes
        return computing + speeds.op_seconds / rows

    kept: list[Tensor] = []
    least_bytes = math.inf
    for branch in _branches(analysis):
        outcomes = _outcomes(analysis, analysis.row_ops_for(t for node in branch for t in node.outputs))
        if outcomes > 2**_MOST_CHOICES:
            continue
        live: dict[Tensor, int] = {}  # with the number of reads that are still to come
        saved, best, best_gain = 0.0, list[Tensor](), 0.0
        for node in branch:
            for tensor in filter(live.__contains__, node.inputs):
                live[tensor] -= 1
            live.update((tensor, len(readers[tensor])) for tensor in node.outputs)
            live = {tensor: reads for tensor, reads in live.items() if reads}
            # What follows the last weights is cheap, and often differs between training and validation.
            saved += seconds(node) if _uses_weights(analysis, node) else 0
            gain = saved - size(live) / _KEPT_BYTES_A_SECOND
            if gain > best_gain and all(map(ops.is_stacked, live)):
                least_bytes = min(least_bytes, size(live) * outcomes)
                if (size(live) + size(kept)) * outcomes <= room:
                    best, best_gain = list(live), gain
        kept += best
    if not kept:
        raise _why_nothing_is_kept(analysis, least_bytes, room).at(None)
    chosen = analysis.row_ops_for(kept)
    saved = sum(map(seconds, chosen)) - size(kept) / _KEPT_BYTES_A_SECOND
    return FrozenCut(analysis, chosen, analysis.entries(chosen), kept, saved)


def _uses_weights(analysis: RowAnalysis, node: Node) -> bool:
    origins = (node.origin, *map(analysis.origin, analysis.operands(node)))
    return Dependence.WEIGHTS in origins or analysis.rules[node].flops > 0


def _outcomes(analysis: RowAnalysis, ops: Collection[Node]) -> int:
    return 1 << sum(Dependence.SEEDS in analysis.origin(tensor) for tensor in analysis.entries(ops))


def _branches(analysis: RowAnalysis) -> list[list[Node]]:
    """Return the row ops from the first frozen weights on, in groups that exchange no features."""
    nodes = [n for n in analysis.rules if all(FEATURES in analysis.origin(tensor) for tensor in n.outputs)]
    groups: dict[Tensor, set[Tensor]] = {}
    for node in nodes:
        first, *others = [*(groups[t] for t in node.inputs if t in groups), set(node.outputs)]
        for other in (other for other in others if other is not first):
            first |= other
            groups.update(dict.fromkeys(other, first))
        groups.update(dict.fromkeys(node.outputs, first))
    branches = collections.defaultdict[int, list[Node]](list)
    for node in nodes:
        branches[id(groups[node.outputs[0]])].append(node)
    return list(branches.values())


def _why_nothing_is_kept(analysis: RowAnalysis, least_bytes: float, room: float) -> Refusal:
    if math.isfinite(least_bytes):
        needs = f"their results take {units.size(least_bytes)} an example"
        return Refusal("memory", f"{needs}, and the budget has {units.size(room)} for each; raise --memory")
    return _why_not_more(analysis)


def _why_not_more(analysis: RowAnalysis) -> Refusal:
    """Return what ends the row ops, for the case that they are too few to be worth keeping."""
    for node in analysis.nodes:
        origin = analysis.origin(node.outputs[0]) if node.outputs else Dependence.CONSTANT
        if (
            node in analysis.rules
            or Dependence.BATCH not in origin
            or not origin & (Dependence.SEEDS | Dependence.LATE)
        ):
            continue
        where = f" in {node.layer}" if node.layer else ""
        others = [each for each in map(analysis.origin, node.inputs) if Dependence.ROWS not in each]
        if any(each & (Dependence.SEEDS | Dependence.LATE) for each in others) and _branches(analysis):
            return TOO_CHEAP
        if any(Dependence.LATE in each for each in others):
            return Refusal("not-repeatable", f"they come after an op{where} that trains or draws")
        if any(Dependence.SEEDS in each for each in others) or Dependence.LATE not in origin:
            return Refusal("not-repeatable", f"the random draws{where} give them new input in every epoch")
        return Refusal("unlisted-op", f"an op{where} is not known to treat each example on its own")
    return TOO_CHEAP

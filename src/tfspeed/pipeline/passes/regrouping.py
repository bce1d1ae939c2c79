"""Notice a rewrite that would make TensorFlow round another way where the last bit matters.

Inside one function TensorFlow turns `x * a * b` into `x * (a * b)`; across two maps it cannot. So
joining or parting two arithmetic ops may change a later integer, though each op stays as it was.
An op is known here by its traceback, which its copies and its batched form share.
"""

from collections.abc import Collection, Iterable, Sequence

from tfspeed.pipeline.batching.split import Padding, Split, split
from tfspeed.pipeline.caching.store import store_of
from tfspeed.pipeline.facts import Facts
from tfspeed.pipeline.graph import edit, families
from tfspeed.pipeline.graph.ir import CACHED, Function, Op
from tfspeed.pipeline.graph.rounding import rounds, sensitive_values
from tfspeed.pipeline.passes.chain import Chain
from tfspeed.pipeline.stages import Map, Stage, walk

ROUNDING = ("rounding", "other rounding could change an integer or a comparison")
_SUMS, _PRODUCTS = families.names("Add AddV2 Sub"), families.names("Mul Div RealDiv")
# For each op, the ops before it that Grappler may join it with.
_JOINS = {
    **dict.fromkeys(_SUMS, _SUMS | {"Exp"}),
    **dict.fromkeys(_PRODUCTS, _PRODUCTS | {"Sqrt", "Sigmoid"}),
    "Log": _SUMS,
}
_NEAR_ONE = families.names("Log Exp")  # these become Log1p and Expm1 whatever else uses their operand
Link = tuple[object, object]  # the earlier op and the later one


def delicate_ops(function: Function, results_too: bool) -> set[Op]:
    """The arithmetic whose last bit could decide an integer or a comparison."""
    sensitive = sensitive_values(function, results_too)
    arithmetic = (op for op in function.ops if op.type in families.ELEMENTWISE and rounds(op))
    return {op for op in arithmetic if op.outputs[0] in sensitive}


def regroups(old: Stage, new: Stage, facts: Facts) -> bool:
    """Whether putting `new` in the place of `old` joins or parts delicate ops."""
    same = set(walk(old)).intersection(walk(new))
    before = {
        function: facts.downstream[stage].rounds
        for stage in walk(old)
        if stage not in same
        for function in _functions(stage)
    }
    delicate = {op.traceback for f, results_too in before.items() for op in delicate_ops(f, results_too)}
    after = [function for stage in walk(new) if stage not in same for function in _functions(stage)]
    return bool(_disturbed(before, after, delicate))


def joins_delicate_ops(function: Function, results_too: bool) -> bool:
    return bool(_links([function], {op.traceback for op in delicate_ops(function, results_too)}))


def split_exactly(
    chain: Chain, bound: dict[Op, tuple[str, str]], results_too: bool, paddings: Sequence[Padding] = ()
) -> Split:
    """Split the chain, and add to `bound` until the cut neither joins nor parts delicate ops."""
    function = chain.function
    delicate = delicate_ops(function, results_too)
    names = {op.traceback for op in delicate}
    written = [stage.function for stage in chain.stages if isinstance(stage, Map)]
    while True:
        cut = split(function, bound, paddings)
        groups = [
            [op for op in function.ops if op in cut.head and chain.homes[op] == position]
            for position in range(len(chain.stages))
        ]
        head = edit.in_parts(function.arguments, groups, cut.carried) if delicate else []
        old, new = (_links(functions, names) for functions in (written, [*head, cut.tail]))
        blamed = {link[1] for link in old - new} | {link[0] for link in new - old}
        stuck = [op for op in delicate if op.traceback in blamed and op not in cut.head]
        if not stuck:
            return cut
        bound.update(dict.fromkeys(stuck, ROUNDING))


def _functions(stage: Stage) -> list[Function]:
    own = list(stage.functions.values())
    return own + [store_of(op).plan.body for function in own for op in function.ops if CACHED in op.attrs]


def _disturbed(before: Iterable[Function], after: Sequence[Function], delicate: set[object]) -> set[Link]:
    # An op that is gone decides nothing any more.
    left = delicate.intersection(op.traceback for function in after for op in function.ops)
    return _links(before, left) ^ _links(after, left)


def _links(functions: Iterable[Function], delicate: Collection[object]) -> set[Link]:
    found: set[Link] = set()
    for function in functions:
        for op in function.ops:
            if op.type not in _JOINS or op.traceback is None or op.traceback not in delicate:
                continue
            makers = [function.producers.get(value) for value in op.inputs]
            # `a * x + b * x` becomes `(a + b) * x`.
            factored = op.type in _SUMS and all(m is not None and m.type in _PRODUCTS for m in makers)
            for value, maker in zip(op.inputs, makers, strict=True):
                if maker is None or maker.traceback is op.traceback or maker.traceback not in delicate:
                    continue
                # Grappler regroups only round a value that has no other use.
                alone = len(function.consumers[value]) == 1 and value not in function.results
                if (factored or maker.type in _JOINS[op.type]) and (
                    alone or {op.type, maker.type} & _NEAR_ONE
                ):
                    found.add((maker.traceback, op.traceback))
    return found

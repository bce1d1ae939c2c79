"""Find the arithmetic that TensorFlow really runs for a function that tf.data calls.

Grappler turns `x * a * b` into `x * (a * b)` and `log(1 + x)` into `log1p(x)`. What it does depends on shapes
and on neighbouring ops, which rewrites change. So it is asked once, about the function as written, and its
answer becomes the function. `emit` then keeps it from changing anything more.
"""

from collections.abc import Sequence
from dataclasses import replace

from tfspeed.pipeline.graph import edit, families, grappler, sums
from tfspeed.pipeline.graph.ir import UNORDERED, Function, Op, Value, computes_with_floats, is_float
from tfspeed.pipeline.graph.simplify import inlined

# Grappler moves casts past these and removes them, which changes no number.
_TRANSPARENT = families.names("Identity StopGradient Snapshot Reshape ExpandDims Squeeze Transpose ReverseV2")
_ASSOCIATIVE = families.names("Add AddV2 AddN Mul")


def as_run(function: Function, in_branch: bool = False) -> Function:
    """An equivalent function whose ops, run one by one just as they stand, give the very same bits.

    `in_branch` says that it is a part of a conditional or a loop.
    """
    if function.compiled or not any(map(computes_with_floats, function.all_ops())):
        return function
    result = inlined(function)
    result = replace(result, ops=tuple(map(_with_branches_as_run, result.ops)))
    if any(map(computes_with_floats, result.ops)):
        result = _optimized_branch(result) if in_branch else _optimized(result, {})
    result = sums.spelled_out(result)
    # A branch is optimized with its caller, and so TensorFlow's copy of it is not what runs.
    return replace(result, traced=None) if in_branch else result


def _with_branches_as_run(op: Op) -> Op:
    if op.type not in families.BRANCHES | families.LOOPS:
        return op
    operands = op.inputs[1:] if op.type in families.BRANCHES else ()
    functions = {
        name: tuple(as_run(_with_constants(body, operands), in_branch=True) for body in group)
        for name, group in op.functions.items()
    }
    return replace(op, functions=functions)


def _with_constants(branch: Function, operands: Sequence[Value]) -> Function:
    pairs = zip(branch.arguments, operands, strict=False)
    known = {
        argument: replace(value, name="") for argument, value in pairs if is_float(value) and value.literal
    }
    ops, results = edit.applied(branch, [known.get(argument, argument) for argument in branch.arguments])
    return replace(branch, ops=ops, results=results)


def _optimized(function: Function, names: dict[Value, str]) -> Function:
    """Other changes of Grappler's are not taken over, as they would hide idioms that batching looks for."""
    answer = grappler.optimized(function, names)
    return function if _calculations(answer) == _calculations(function) else answer


def _optimized_branch(branch: Function) -> Function:
    """The order of terms may follow the names that its arguments get in the caller, which are not known."""
    given = [*branch.arguments, *(value for value in branch.consumers if value.given and not value.name)]
    first = _optimized(branch, {value: f"0{n:04}" for n, value in enumerate(given)})
    if not any(op.type in _ASSOCIATIVE for op in first.ops):
        return first
    last = _optimized(branch, {value: f"zzz{n:04}" for n, value in enumerate(reversed(given))})
    if _calculations(first) == _calculations(last):
        return first
    doubtful = {op for op in first.ops if op.type in _ASSOCIATIVE and computes_with_floats(op)}
    ops = (op.with_attrs(**{UNORDERED: True}) if op in doubtful else op for op in first.ops)
    return replace(first, ops=tuple(ops))


def _calculations(function: Function) -> set[int]:
    """What it computes from floats, in a form that two functions share if they get the same bits."""
    known: dict[Value, object] = {}

    def of(value: Value) -> object:
        if value.constant is not None and value.constant.size <= grappler.LARGEST_SHOWN and is_float(value):
            return value.dtype, value.constant.shape, value.constant.tobytes()
        return known.get(value, value)

    found = set()
    for op in function.ops:
        if op.type in _TRANSPARENT or (op.type == "Cast" and not is_float(op.inputs[0])):
            known[op.outputs[0]] = of(op.inputs[0])
            continue
        source = op.done
        if computes_with_floats(op) and not op.bodies:
            operands = [hash(of(value)) for value in op.inputs if is_float(value)]
            source = hash((op.type, *(sorted(operands) if op.type in families.COMMUTATIVE else operands)))
            found.add(source)
        known.update((value, (source, index)) for index, value in enumerate(op.outputs))
    return found

"""Bring a function into the form that analysis and batching expect. Its meaning stays the same.

Calls are inlined, constants folded, shapes inferred again, and unused ops dropped.
"""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.canonicalize.certain_draws import certain_outcome
from tfspeed.compiler.ir import Function, Op, Value, edit, families
from tfspeed.compiler.ir.effects import must_run
from tfspeed.compiler.ir.ops import CACHED, INLINED, is_float
from tfspeed.internals.graph import graphs

_MOST_SIZES = 64  # a constant with more elements than this says nothing of a shape
# A type, the sizes if the rank is known, and the bytes of a constant.
Operand = tuple[tf.DType, tuple[int | None, ...] | None, bytes | None]
_LARGEST_FOLDED, _LARGEST_REARRANGED = 1 << 18, 1 << 21  # elements
_NO_OPS = families.names(
    "Identity StopGradient Snapshot PreventGradient EnsureShape Reshape BroadcastTo Cast"
)
# The shape, and the constant if any, of each operand for which a branch has been simplified.
_simplified_for: weakref.WeakKeyDictionary[Function, list[tuple[tf.TensorShape, np.ndarray | None]]] = (
    weakref.WeakKeyDictionary()
)


def simplify(function: Function) -> Function:
    return _specialized(function, function.arguments)


def inlined(function: Function) -> Function:
    """Return the function with its calls inlined, and nothing else changed."""
    builder = _Inliner()
    results = builder.inline(edit.pruned(function), function.arguments, frozenset())
    return replace(function, ops=tuple(builder.ops), results=tuple(results))


def _specialized(function: Function, operands: Sequence[Value]) -> Function:
    """Return the function simplified for a caller that passes `operands`, which may be constants."""
    builder, arguments = _Builder(), tuple(map(_narrowed, function.arguments, operands))
    known = [
        Value.of(operand.constant, operand.dtype) if _is_small_constant(operand) else argument
        for argument, operand in zip(arguments, operands, strict=True)
    ]
    results = builder.inline(edit.pruned(function), known, frozenset())
    simple = replace(function, arguments=arguments, ops=tuple(builder.ops), results=tuple(results))
    return edit.pruned(edit.with_errors_kept(simple, builder.measured)).with_trace(function.traced)


def _specialized_branch(branch: Function, operands: Sequence[Value]) -> Function:
    """Return the branch simplified, and the very same one if it has been for such operands before."""
    known = [(value.shape, value.constant if _is_small_constant(value) else None) for value in operands]
    before = _simplified_for.get(branch)
    if before is not None and all(a[0] == b[0] and a[1] is b[1] for a, b in zip(known, before, strict=True)):
        return branch
    simple = _specialized(branch, operands)
    _simplified_for[simple] = known
    return simple


def _narrowed(argument: Value, operand: Value) -> Value:
    """Return a branch's argument with the shape of its operand, if more has become known of that."""
    is_data = not argument.given and argument.dtype not in (tf.variant, tf.resource)
    knows_more = is_data and operand.shape != argument.shape and operand.shape.is_subtype_of(argument.shape)
    return replace(argument, shape=operand.shape) if knows_more else argument


def _is_small_constant(value: Value) -> bool:
    return value.constant is not None and value.constant.size <= _LARGEST_FOLDED


class _Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        # An op that is dropped hands on the checks that it waited for: by its outputs and by its `done`.
        self._waits: dict[object, frozenset[object]] = {}
        self.measured: list[Value] = []  # the operands of the shape queries that were folded
        self._producers: dict[Value, Op] = {}

    def inline(self, function: Function, operands: Sequence[Value], after: frozenset[object]) -> list[Value]:
        renames = dict(zip(function.arguments, operands, strict=True))
        for written in function.ops:
            inherited = (self._waits.get(key, ()) for key in (*written.after, *written.inputs))
            op = replace(edit.rewired(written, renames), after=after.union(*inherited))
            start = len(self.ops)
            outputs = self._add(op)
            added = self.ops[start:]
            self._waits[op.done] = frozenset(new.done for new in added if must_run(new)) or op.after
            for old, new in zip(written.outputs, outputs, strict=True):
                renames[old] = new if old.given else self._with_shape(new, old.shape, op)
                if not added and not old.given:
                    self._waits[old] = op.after
        return [renames.get(value, value) for value in function.results]

    def _add(self, op: Op) -> Sequence[Value]:
        if can_be_inlined(op):
            return self.inline(edit.pruned(op.bodies[0]), op.inputs, op.after)
        if op.type in families.BRANCHES:
            return self._add_branch(op)
        if op.type == "IdentityN" or _changes_nothing(op):
            return op.inputs[: len(op.outputs)]
        # With `summarize` 0 it is edit.keep_alive, which is there to run.
        is_check = op.type == "Assert" and op.attr("summarize") != 0
        if is_check and op.inputs[0].constant is not None and op.inputs[0].constant.all():
            return ()
        op = with_inferred_shapes(op)
        if (folded := _folded(op)) is not None:
            if op.type in families.SHAPE_QUERIES:
                self.measured.extend(op.inputs)
            return folded
        self.ops.append(op)
        self._producers.update(dict.fromkeys(op.outputs, op))
        return op.outputs

    def _add_branch(self, op: Op) -> Sequence[Value]:
        choice, *operands = op.inputs
        if (outcome := certain_outcome(choice, self._producers)) is not None:
            self.measured.append(choice)
            choice = Value.of(outcome, tf.bool)
        if choice.constant is not None and choice.shape.rank == 0 and choice.dtype in (tf.bool, tf.int32):
            branches = branches_of(op)
            index = int(choice.constant)
            return self.inline(branches[index if 0 <= index < len(branches) else -1], operands, op.after)
        op = op.with_bodies(lambda branch: _specialized_branch(branch, operands))
        if (check := _guarded_assertion(op)) is not None:
            self.ops.append(check)
            return [choice]
        self.ops.append(op := _with_shapes_of_branches(op))
        return op.outputs

    def _with_shape(self, value: Value, shape: tf.TensorShape, op: Op) -> Value:
        """Keep what `set_shape` said of an output that is now another value."""
        if value.given or value.shape.is_subtype_of(shape):
            return value
        shaped = Value(value.dtype, value.shape.merge_with(shape))
        self.ops.append(replace(edit.identity(value, shaped), traceback=op.traceback))
        return shaped


class _Inliner(_Builder):
    def _add(self, op: Op) -> Sequence[Value]:
        if can_be_inlined(op):
            return self._called(op, op.bodies[0], op.inputs)
        self.ops.append(op)
        return op.outputs

    def _called(self, op: Op, body: Function, operands: Sequence[Value]) -> Sequence[Value]:
        start, operands = len(self.ops), self._handed(operands, f"Func/{op.name}/input")
        results = self._handed(self.inline(edit.pruned(body), operands, op.after), f"Func/{op.name}/output")
        self.ops[start:] = (
            new.with_attrs(**{INLINED: True}) if new.type == "Identity" else new for new in self.ops[start:]
        )
        return results

    def _handed(self, values: Sequence[Value], scope: str) -> list[Value]:
        # Floats go into and out of the function through an Identity, as they do in TensorFlow's graph.
        copies = [Value(v.dtype, v.shape) if is_float(v) else v for v in values]
        for number, (value, copy) in enumerate(zip(values, copies, strict=True)):
            if copy is not value:
                self.ops.append(replace(edit.identity(value, copy), name=f"{scope}/_{number}"))
        return copies


def can_be_inlined(op: Op) -> bool:
    sealed = op.attr(graphs.MUST_COMPILE) or CACHED in op.attrs
    return op.type in families.CALLS and not op.bodies[0].compiled and not sealed


def branches_of(op: Op) -> tuple[Function, ...]:
    """Return the branches of an If or a Case, in the order in which its first operand indexes them."""
    if "branches" in op.functions:
        return op.functions["branches"]
    return op.functions["else_branch"] + op.functions["then_branch"]


def _with_shapes_of_branches(op: Op) -> Op:
    """Return a conditional whose results have the shapes on which all its branches agree."""
    # A branch's shapes may rest on those of its arguments, which the caller may have ceased to trust.
    pairs = (pair for body in op.bodies for pair in zip(op.body_operands, body.arguments, strict=True))
    if all(value.static for value in op.outputs) or not all(a.shape.is_subtype_of(b.shape) for a, b in pairs):
        return op
    outputs = []
    for output, *results in zip(op.outputs, *(body.results for body in op.bodies), strict=True):
        common = functools.reduce(tf.TensorShape.most_specific_compatible_shape, (v.shape for v in results))
        outputs.append(_narrowed(output, Value(output.dtype, common)))
    return replace(op, outputs=tuple(outputs))


def _changes_nothing(op: Op) -> bool:
    if op.type not in _NO_OPS or op.inputs[0].dtype != op.outputs[0].dtype:
        return False
    if op.type in ("Reshape", "BroadcastTo"):
        target = op.inputs[1].constant
        return op.inputs[0].static and target is not None and op.inputs[0].shape.as_list() == target.tolist()
    return op.type != "EnsureShape" or bool(op.inputs[0].shape.is_subtype_of(op.attr("shape")))


def _folded(op: Op) -> list[Value] | None:
    if op.type in families.SHAPE_QUERIES:
        if not all(v.shape.rank is not None if op.type == "Rank" else v.static for v in op.inputs):
            return None
        answer = {"Rank": len, "Size": tf.TensorShape.num_elements}.get(op.type, tf.TensorShape.as_list)
        return [Value.of(answer(v.shape), out.dtype) for v, out in zip(op.inputs, op.outputs, strict=True)]
    is_known = op.type in families.DATA_OPERANDS or op.type in _FOLDED_TOO
    if (
        not is_known
        or any(v.constant is None for v in op.inputs)
        or not _is_small(op)
        or graphs.is_stateful(op.type)
    ):
        return None
    try:
        arrays = graphs.run_kernel(
            op.type, [(v.constant, v.dtype) for v in op.inputs], op.attrs, len(op.outputs)
        )
    except tf.errors.OpError:
        return None  # The error belongs to the run.
    return [Value.of(np.asarray(a), v.dtype) for a, v in zip(arrays, op.outputs, strict=True)]


def _is_small(op: Op) -> bool:
    """Return whether its results may become constants. Large ones must not outgrow the operands."""
    room = min(max(sum(v.shape.num_elements() for v in op.inputs), _LARGEST_FOLDED), _LARGEST_REARRANGED)
    return all(v.static and v.shape.num_elements() <= room for v in op.outputs)


_FOLDED_TOO = families.names(
    "Range LinSpace BroadcastArgs InvertPermutation MatrixDiagV3 MatrixInverse MatrixBandPart StringFormat "
    "StatelessRandomGetAlg TensorScatterUpdate ScatterNd ConcatOffset"
)


def _guarded_assertion(op: Op) -> Op | None:
    """Return the assertion, if the op is a conditional that only makes one."""
    # tf.debugging wraps its Assert in a branch, only to spare copies from a GPU.
    if "then_branch" not in op.functions or op.inputs[0].dtype != tf.bool or op.inputs[0].shape.rank != 0:
        return None
    failing, passing = branches_of(op)
    if passing.ops or [inner.type for inner in failing.ops] != ["Assert"]:
        return None
    [check], _ = edit.applied(failing, op.inputs[1:])
    if check.inputs[0] is not op.inputs[0] or edit.applied(passing, op.inputs[1:])[1] != op.inputs[:1]:
        return None
    return replace(check, after=op.after)


def with_inferred_shapes(op: Op) -> Op:
    """Return the op with its shapes inferred again, as new constants may settle some that were open."""
    if all(value.static for value in op.outputs) or op.functions or op.type.startswith("tfspeed."):
        return op
    attrs = tuple(
        (name, value.SerializeToString()) for name, value in sorted(op.attrs.items()) if name[0] != "_"
    )
    try:
        inferred = _shapes(op.type, attrs, tuple(map(_operand, op.inputs)))
        shapes = [value.shape.merge_with(shape) for value, shape in zip(op.outputs, inferred, strict=True)]
    except ValueError:
        return op  # It fails when it runs, and is left to do so.
    return replace(op, outputs=tuple(replace(v, shape=s) for v, s in zip(op.outputs, shapes, strict=True)))


def _operand(value: Value) -> Operand:
    known = value.constant if value.dtype != tf.string else None
    telling = known is not None and known.size <= _MOST_SIZES and (value.dtype.is_integer or not known.ndim)
    sizes = None if value.shape.rank is None else tuple(value.shape)
    return value.dtype, sizes, known.tobytes() if known is not None and telling else None


# Building the op takes a millisecond, and a search asks about the same ones again and again.
@functools.lru_cache(maxsize=4096)
def _shapes(
    op_type: str, attrs: tuple[tuple[str, bytes], ...], operands: tuple[Operand, ...]
) -> list[tf.TensorShape]:
    with tf.Graph().as_default():
        inputs = [_stand_in(*operand).outputs[0] for operand in operands]
        parsed = {name: graphs.AttrValue.FromString(value) for name, value in attrs}
        return [result.shape for result in graphs.add_op(op_type, inputs, parsed, "op").outputs]


def _stand_in(dtype: tf.DType, sizes: tuple[int | None, ...] | None, data: bytes | None) -> tf.Operation:
    if data is not None:
        array = np.frombuffer(data, dtype.as_numpy_dtype).reshape(tf.TensorShape(sizes).as_list())
        return graphs.add_op("Const", [], graphs.constant_attrs(array, dtype))
    shape = graphs.AttrValue(shape=tf.TensorShape(sizes).as_proto())
    attrs = {"dtype": graphs.AttrValue(type=dtype.as_datatype_enum), "shape": shape}
    return graphs.add_op("Placeholder", [], attrs)

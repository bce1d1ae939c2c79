"""Read a jaxpr as one list of nodes, tell which keep examples apart, and run those for any number."""

import math
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.extend.core.primitives import broadcast_in_dim_p

from tfspeed.training.frozen.batches import bytes_in, digest
from tfspeed.training.frozen.rows import Node, RowRule

# The parameter that holds the body of each call. The step has been differentiated, so a rule for that can go.
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_ELEMENTWISE = frozenset(
    [
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "neg",
        "abs",
        "sign",
        "max",
        "min",
        "clamp",
        "pow",
        "integer_pow",
        "square",
        "sqrt",
        "rsqrt",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log1p",
        "tanh",
        "logistic",
        "erf",
        "erfc",
        "sin",
        "cos",
        "floor",
        "ceil",
        "round",
        "is_finite",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "and",
        "or",
        "xor",
        "not",
        "select_n",
        "convert_element_type",
        "stop_gradient",
        "copy",
    ]
)
# The parameter that names the axes on which each works.
_DROPPING_AXES = {
    **dict.fromkeys(
        ["reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"], "axes"
    ),
    "argmax": "axes",
    "argmin": "axes",
    "squeeze": "dimensions",
}
_KEEPING_AXES = {"rev": "dimensions", "cumsum": "axis", "split": "axis"}
# The parameter that holds the number of examples.
_COUNTING_ROWS = {"reshape": "new_sizes", "broadcast_in_dim": "shape", "slice": "limit_indices"}
_WINDOWS = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")


@dataclass(frozen=True, eq=False)
class Operand:
    shape: tuple[int, ...]
    dtype: Any
    constant: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, variable: Any, constant: Any = None) -> "Operand":
        return cls(tuple(variable.aval.shape), variable.aval.dtype, constant)


@dataclass(frozen=True)
class Equation:
    primitive: Any
    params: Mapping[str, Any]
    context: Any
    shape: tuple[int, ...] = ()  # to broadcast to, if operands have been narrowed to what they were made from


class JaxprReader:
    """Collects the equations of a jaxpr and of all that it calls."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._narrow: dict[Operand, Operand] = {}

    def read(self, closed: Any, arguments: Sequence[Operand], layer: str = "") -> list[Operand]:
        """Add the equations, and return the results."""
        values = dict(zip(closed.jaxpr.invars, arguments, strict=True))
        values.update(
            (v, Operand.of(v, c)) for v, c in zip(closed.jaxpr.constvars, closed.consts, strict=True)
        )

        def value(atom: Any) -> Operand:
            return Operand.of(atom, atom.val) if isinstance(atom, Literal) else values[atom]

        for each in closed.jaxpr.eqns:
            inputs, name = list(map(value, each.invars)), each.primitive.name
            inside = (
                layer or re.sub(r"\w*\(|\)", "", str(each.source_info.name_stack)).strip("/").split("/")[-1]
            )
            if name in _CALLS and hasattr(each.params.get(_CALLS[name]), "consts"):
                outputs = self.read(each.params[_CALLS[name]], inputs, inside)
            else:
                outputs = list(map(Operand.of, each.outvars))
                self._add(Equation(each.primitive, each.params, each.ctx), inputs, outputs, inside)
            values.update(zip(each.outvars, outputs, strict=True))
        return list(map(value, closed.jaxpr.outvars))

    def _add(self, op: Equation, inputs: list[Operand], outputs: list[Operand], layer: str) -> None:
        # JAX spreads a constant, or the draw of a flip, over a whole image before it selects by it.
        narrow = [self._narrow.get(value, value) for value in inputs]
        if op.primitive.name in _ELEMENTWISE and narrow != inputs:
            op, inputs = replace(op, shape=outputs[0].shape), narrow
        self.nodes.append(Node(op, tuple(inputs), tuple(outputs), layer=layer))
        if op.primitive is broadcast_in_dim_p and len(inputs) == 1:
            sizes = dict(zip(op.params["broadcast_dimensions"], narrow[0].shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(outputs[0].shape)))
            if shape != outputs[0].shape:
                self._narrow[outputs[0]] = smaller = Operand(shape, outputs[0].dtype)
                spreading = replace(op, params={**op.params, "shape": shape})
                self.nodes.append(Node(spreading, (narrow[0],), (smaller,), layer=layer))


class JaxOps:
    """The `OpRules` of a trace whose batches have `rows` examples. It follows their axis."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._axes: dict[Operand, int] = {}

    def axis(self, tensor: Operand) -> int:
        return self._axes.get(tensor, 0)

    def is_stacked(self, tensor: Operand) -> bool:
        return self.axis(tensor) == 0

    def row_bytes(self, tensor: Operand) -> int | None:
        if tensor.shape[self.axis(tensor) :][:1] != (self._rows,) or not isinstance(tensor.dtype, np.dtype):
            return None
        return math.prod(tensor.shape) // self._rows * tensor.dtype.itemsize or None

    def is_boolean(self, tensor: Operand) -> bool:
        return bool(tensor.dtype == np.bool_)

    def rule(self, node: Node, is_fixed: Sequence[bool]) -> RowRule | None:
        name, params, shapes = node.op.primitive.name, node.op.params, [value.shape for value in node.inputs]
        varying = [at for at, fixed in enumerate(is_fixed) if not fixed]
        axes = {at: self.axis(node.inputs[at]) for at in varying}
        if not node.outputs or not all(self.row_bytes(node.inputs[at]) for at in varying):
            return None
        axis, rows, terms = axes[varying[0]], varying, 0
        moved: int | None = None
        if name in _ELEMENTWISE or name == "concatenate":
            rows = [at for at, shape in enumerate(shapes) if shape[axis:][:1] == (self._rows,)]
            is_aligned = all(self.axis(node.inputs[at]) == axis for at in (*rows, *varying))
            moved = axis if is_aligned and params.get("dimension") != axis else None
        elif name == "dot_general":
            moved = _axis_of_product(params["dimension_numbers"], axes, len(shapes[0]))
            terms = math.prod(shapes[0][each] for each in params["dimension_numbers"][0][0])
        elif name == "gather":
            numbers = params["dimension_numbers"]
            is_by_row = 0 not in numbers.offset_dims and not getattr(numbers, "operand_batching_dims", ())
            moved = 0 if is_by_row and axes == {1: 0} and len(shapes[1]) > 1 else None
        elif name == "conv_general_dilated" and varying == [0]:
            numbers = params["dimension_numbers"]
            moved = (
                numbers.out_spec[0]
                if numbers.lhs_spec[0] == axis and params["batch_group_count"] == 1
                else None
            )
            terms = math.prod(shapes[1]) // shapes[1][numbers.rhs_spec[0]]
        elif varying == [0]:
            moved = _axis_after(name, params, axis, shapes[0])
        if moved is None:
            return None
        self._axes.update(dict.fromkeys(node.outputs, moved))
        return RowRule(rows, flops=2 * terms * math.prod(node.outputs[0].shape) / self._rows)

    def resized(self, node: Node, rows: int) -> Node:
        """Return the row op with another number of examples in its parameters and in its results' shapes."""
        axis, params = self.axis(node.outputs[0]), dict(node.op.params)
        if (counting := _COUNTING_ROWS.get(node.op.primitive.name)) is not None:
            params[counting] = _with_size(params[counting], axis, rows)
        shape = node.op.shape and _with_size(node.op.shape, axis, rows)
        return replace(node, op=replace(node.op, params=params, shape=shape))


def _with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _axis_of_product(numbers: Any, axes: Mapping[int, int], left_rank: int) -> int | None:
    """Return where a product has the examples that its operands have at `axes`, unless it mixes them."""
    summed, paired = (list(map(list, each)) for each in numbers)
    if len(axes) == 2:
        pairs = list(zip(*paired, strict=True))
        return pairs.index((axes[0], axes[1])) if (axes[0], axes[1]) in pairs else None
    [(side, axis)] = axes.items()
    if axis in (taken := summed[side] + paired[side]):
        return None
    # The result has the paired axes, then the left operand's free ones, then the right one's.
    start = left_rank - len(summed[0]) if side else len(paired[0])
    return start + axis - sum(each < axis for each in taken)


def _axis_after(name: str, params: Mapping[str, Any], axis: int, shape: Sequence[int]) -> int | None:
    """Return where an op of one operand puts the examples, if it keeps them apart and its result has all."""
    if name in _DROPPING_AXES or name in _KEEPING_AXES:
        named = np.ravel(params[(_DROPPING_AXES | _KEEPING_AXES)[name]])
        return None if axis in named else axis - int(np.sum(named < axis)) * (name in _DROPPING_AXES)
    if name in ("reduce_window_max", "reduce_window_min", "reduce_window_sum"):
        is_whole = all(params[each][axis] == 1 for each in _WINDOWS) and not any(params["padding"][axis])
        return axis if is_whole else None
    if name == "pad":
        return None if any(params["padding_config"][axis]) else axis
    if name == "transpose":
        return list(params["permutation"]).index(axis)
    if name == "broadcast_in_dim":
        return int(params["broadcast_dimensions"][axis])
    if name == "reshape" and params["dimensions"] is None:
        sizes, before = params["new_sizes"], math.prod(shape[:axis])
        fitting = (
            at for at, size in enumerate(sizes) if size == shape[axis] and math.prod(sizes[:at]) == before
        )
        return next(fitting, None)
    return axis if name == "slice" else None


def evaluate(
    nodes: Sequence[Node],
    given: Mapping[Operand, Any],
    results: Sequence[Operand],
    with_rows: Mapping[Operand, Any] | None = None,
    rules: Mapping[Node, RowRule | None] | None = None,
) -> list[Any]:
    """Run the nodes. Those that have `rules` start from the arrays `with_rows`, of any number of examples."""
    values, by_row = dict(given), dict(with_rows or {})

    def value(operand: Operand) -> Any:
        return values[operand] if operand.constant is None else jnp.asarray(operand.constant, operand.dtype)

    for node in nodes:
        op, rule = node.op, (rules or {}).get(node)
        inputs = [by_row[v] if rule and at in rule.rows else value(v) for at, v in enumerate(node.inputs)]
        with op.context.manager:
            made = op.primitive.bind(
                *(jnp.broadcast_to(a, op.shape) if op.shape else a for a in inputs), **op.params
            )
        made = made if op.primitive.multiple_results else [made]
        (by_row if rule else values).update(zip(node.outputs, made, strict=True))
    return [by_row[result] if result in by_row else value(result) for result in results]


def name_of(nodes: Sequence[Node], arguments: Sequence[Operand], results: Sequence[Operand]) -> str:
    """Return a name for the work, given the shapes of its arguments."""
    numbers = {value: number for number, value in enumerate(arguments)}

    def parts() -> Iterator[Any]:
        for node in nodes:
            # The text of a jaxpr does not show the arrays that it holds.
            has_body = any(hasattr(each, "eqns") for each in jax.tree.leaves(list(node.op.params.values())))
            params = uuid.uuid4() if has_body else dict(node.op.params)
            yield repr(
                (node.op.primitive.name, params, node.op.shape, list(map(numbers.get, node.inputs)))
            ).encode()
            for constant in (value for value in node.inputs if value.constant is not None):
                yield repr((constant.shape, constant.dtype)).encode()
                yield bytes_in(np.asarray(constant.constant, constant.dtype))
            numbers.update((value, len(numbers)) for value in node.outputs if value not in numbers)
        yield repr(list(map(numbers.get, results))).encode()

    return digest(*parts()).hex()

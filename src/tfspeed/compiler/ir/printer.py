"""Print the IR as text that looks like Python: a `def` for each function, then a line for each stage."""

import itertools
import linecache
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.ops import Function, Op, Value
from tfspeed.compiler.ir.places import place_of_op
from tfspeed.compiler.ir.stages import Stage
from tfspeed.internals.data import datasets
from tfspeed.place import describe

_MOST_SHOWN = 6  # elements of a constant
# These follow from the operands, or tell a reader nothing.
_UNSHOWN = (
    *("N", "metadata", "token", "summarize", "serialized_options", "legacy_autotune"),
    *("preserve_cardinality", "use_inter_op_parallelism", "config_proto", "container", "shared_name"),
)


def print_pipeline(root: Stage, source_lines: bool = True) -> str:
    """Return the text of a pipeline. With `source_lines`, comments quote the user's code behind its ops."""
    printer = _Printer(source_lines)
    printer.stage(root)
    return "\n\n".join([*printer.functions, "\n".join(printer.stages)]) + "\n"


class _Printer:
    def __init__(self, source_lines: bool) -> None:
        self.functions: list[str] = []
        self.stages: list[str] = []
        self._source_lines, self._datasets = source_lines, itertools.count()

    def stage(self, stage: Stage) -> str:
        """Add the lines of a stage and its inputs, and return the name of its variable."""
        inputs = list(map(self.stage, stage.inputs))
        name = inputs[0] if inputs else f"ds{next(self._datasets)}"
        callee = stage.op if stage.kind is Kind.OTHER else stage.kind.name.lower()
        operands = [*inputs[1:], *map(self._function, stage.functions.values())]
        operands += _keywords({**stage.arguments, "direct": stage.direct})
        call = f"{callee}({', '.join(operands)})"
        types = ", ".join(map(_type, datasets.flat_specs(stage.spec)))
        self.stages.append(f"{name} = {name}.{call}" if inputs else f"{name} = {call}  # {types}")
        return name

    def _function(self, function: Function) -> str:
        """Add the definition of a function after those that it calls, and return its name."""
        names = {value: f"x{number}" for number, value in enumerate(function.arguments)}
        numbers, lines, last_place = itertools.count(), [], None

        def operand(value: Value) -> str:
            return names.get(value) or _given(value)

        for op in function.ops:
            if self._source_lines and (place := place_of_op(op)) and place != last_place:
                text, last_place = linecache.getline(place.file, place.line).strip(), place
                lines.append(f"# {describe(place.file, place.line)}: {text}".rstrip())
            call = self._call(op, list(map(operand, op.inputs)))
            names.update((value, f"v{next(numbers)}") for value in op.outputs if value not in names)
            targets, types = (", ".join(map(show, op.outputs)) for show in (operand, _type))
            lines.append(f"{targets} = {call}  # {types}" if op.outputs else call)
        lines.append(f"return {', '.join(map(operand, function.results))}".rstrip())
        name = f"f{len(self.functions)}"
        arguments = ", ".join(f"{names[value]}: {_type(value)}" for value in function.arguments)
        head = "@xla\n" * function.compiled + f"def {name}({arguments}):"
        self.functions.append("\n    ".join([head, *lines]))
        return name

    def _call(self, op: Op, operands: list[str]) -> str:
        if op.cache:
            return f"cached({', '.join([self._function(op.cache.body), *operands])})"
        # A protobuf map's order differs between processes.
        called = [f"{name}={self._function(f)}" for name in sorted(op.functions) for f in op.functions[name]]
        attrs = {name: op.attr(name) for name in sorted(op.attrs) if name[0] != "_"}
        needs = [f"needs={type(op.allocation).__name__}"] if op.allocation else []
        return f"{op.type}({', '.join([*operands, *called, *_keywords(attrs), *needs])})"


def _keywords(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the settings that are plain values, and are not zero, false or empty."""
    for name, value in settings.items():
        plain = isinstance(value, bool | int | float | str | bytes) or tf.is_tensor(value)
        numbers = isinstance(value, list) and all(type(item) is int for item in value)
        shown = _array(np.asarray(value)) if (plain or numbers) and name not in _UNSHOWN else None
        if shown not in (None, "0", "0.0", "False", "''", "b''", "[]"):
            yield f"{name}={shown}"


def _given(value: Value) -> str:
    if value.constant is not None:
        return _array(value.constant) or f"constant({_type(value)})"
    return f"{'captured' if value.given else 'undefined'}({_type(value)})"


def _array(array: np.ndarray) -> str | None:
    if array.size > _MOST_SHOWN:
        return None
    # As a Python float, a float32 shows digits that nobody wrote.
    return repr((array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist())


def _type(value: Value | tf.TensorSpec) -> str:
    sizes = "..." if value.shape.rank is None else ", ".join(map(str, value.shape))
    return f"{value.dtype.name}[{sizes}]" if sizes else str(value.dtype.name)

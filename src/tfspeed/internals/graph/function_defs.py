"""Write a function's definition node by node, which takes a tenth of the time of tracing it."""

import collections
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import auto_control_deps, auto_control_deps_utils, op_def_registry, ops

from tfspeed.internals.graph import graphs
from tfspeed.internals.graph.graphs import AttrValue
from tfspeed.internals.graph.memo import Memo

INLINES_BRANCHES = "_lower_using_switch_merge"  # whether a conditional's branches are written into its caller
# These are flagged as stateful, and yet tf.function lets them run in any order, or not at all.
_UNORDERED = auto_control_deps.LEGACY_RANDOM_OPS | auto_control_deps.SKIPPED_ORDER_INSENSITIVE_STATEFUL_OPS
# These are flagged as stateful, and their own kernels keep nothing from one call to the next.
_FORGETFUL = ("Assert", "If", "Case", "While", "StatefulPartitionedCall")
# XLA keeps what it has compiled by the function's name, so equal functions get one name.
_shared: Memo[bytes, Any] = Memo(most_entries=256, most_bytes=32 << 20)


class Output(NamedTuple):
    """Names an argument of the function, or one result of a node."""

    name: str
    dtype: tf.DType


class _Shareable(AtomicFunction):
    """Holds a function whose kernels keep no state, and which refers to no graph and no tensor."""


def can_write(op_type: str) -> bool:
    """Return whether the order in which the op must run follows from its type and its own operands."""
    special = ("Dataset", "Iterator", "Collective", "Switch", "Merge")
    return op_def_registry.get(op_type) is not None and not any(word in op_type for word in special)


class FunctionWriter:
    """Collects the nodes of one function, and orders those with state by the rules of `tf.function`."""

    def __init__(self) -> None:
        self._definition = FunctionDef()
        self._names = collections.Counter[str]()
        self._callees: dict[str, Any] = {}
        self._keeps_state = False
        self._with_effects: list[str] = []
        self._reads: set[str] = set()  # these run only if their results are used
        self._originals: dict[str, str] = {}  # for each copy of a handle
        # By handle. The ops with state and no handle all write to "".
        self._last_write: dict[str, str] = {}
        self._reads_since: dict[str, list[str]] = {}

    def argument(self, dtype: tf.DType, shape: tf.TensorShape) -> Output:
        arguments = self._definition.signature.input_arg
        name = f"arguments_{len(arguments)}"
        if dtype != tf.resource:
            self._definition.arg_attr[len(arguments)].attr["_output_shapes"].list.shape.append(
                shape.as_proto()
            )
        arguments.add(name=name, type=dtype.as_datatype_enum)
        return Output(name, dtype)

    def constant(self, array: np.ndarray, dtype: tf.DType) -> Output:
        return self.node("Const", [], [dtype], graphs.constant_attrs(array, dtype))[1][0]

    def callee(self, function: graphs.Traced) -> str:
        """Return the name by which a node's attribute calls the function."""
        self._callees[name := tf.compat.as_str(function.definition.name)] = function.definition
        return name

    def node(
        self,
        op_type: str,
        inputs: Sequence[Output],
        types: Sequence[tf.DType],
        attrs: Mapping[str, AttrValue],
        after: Iterable[str] = (),
        name: str = "",
        device: str = "",
    ) -> tuple[str, list[Output]]:
        """Add a node that waits for those named in `after`. Return its name, and its results of `types`."""
        op_def, name = op_def_registry.get(op_type), name or op_type
        self._names[name] += 1
        name = name if self._names[name] == 1 else f"{name}_{self._names[name] - 1}"
        node = self._definition.node_def.add(name=name, op=op_type, device=device)
        for key, value in attrs.items():
            node.attr[key].CopyFrom(value)
        _complete(node, op_def, [given.dtype for given in inputs])
        waits = dict.fromkeys((*after, *self._ordered(node, op_def.is_stateful, inputs)))
        node.input.extend([*(given.name for given in inputs), *(f"^{earlier}" for earlier in waits)])
        self._definition.signature.is_stateful |= op_def.is_stateful
        self._keeps_state |= op_def.is_stateful and op_type not in _FORGETFUL
        outputs = [Output(*pair) for pair in zip(_output_names(node, op_def), types, strict=True)]
        if op_type == "Identity" and types[0] == tf.resource:
            self._originals[outputs[0].name] = self._originals.get(inputs[0].name, inputs[0].name)
        return name, outputs

    def _ordered(self, node: Any, is_stateful: bool, inputs: Sequence[Output]) -> list[str]:
        """Note the node's reads and writes, and return the earlier nodes that it must wait for."""
        has_effect = is_stateful and node.op not in _UNORDERED
        only_reads = node.op in auto_control_deps_utils.RESOURCE_READ_OPS
        if has_effect:
            self._with_effects.append(node.name)
        if only_reads:
            self._reads.add(node.name)
        marked = node.attr.get(auto_control_deps_utils.READ_ONLY_RESOURCE_INPUTS_ATTR)
        writes: dict[str, bool] = {}
        for position, given in enumerate(inputs):
            if given.dtype == tf.resource:
                handle = self._originals.get(given.name, given.name)
                is_read = only_reads or (marked is not None and position in marked.list.i)
                writes[handle] = writes.get(handle, False) or not is_read
        waits = []
        for handle, is_write in (writes or ({"": True} if has_effect else {})).items():
            if handle in self._last_write:
                waits.append(self._last_write[handle])
            if is_write:
                waits += self._reads_since.pop(handle, ())
                self._last_write[handle] = node.name
            else:
                self._reads_since.setdefault(handle, []).append(node.name)
        return waits

    def finish(self, results: Sequence[Output], marks: Mapping[str, bool]) -> Any:
        """Register the function with TensorFlow, which holds it for as long as the result lives."""
        definition = self._definition
        used = (*(name for node in definition.node_def for name in node.input), *(r.name for r in results))
        unused_reads = self._reads - {name.partition(":")[0] for name in used} if self._reads else ()
        must_run = [name for name in self._with_effects if name not in unused_reads]
        after = [self.node("NoOp", [], [], {}, must_run)[0]] if must_run else []
        for number, result in enumerate(results):
            _, [copy] = self.node("Identity", [result], [result.dtype], {}, after)
            definition.signature.output_arg.add(name=f"result_{number}", type=result.dtype.as_datatype_enum)
            definition.ret[f"result_{number}"] = copy.name
        definition.signature.control_output.extend(must_run)
        definition.control_ret.update({name: name for name in must_run})
        definition.attr["_construction_context"].s = b"kEagerRuntime"
        for mark, value in marks.items():
            definition.attr[mark].b = value
        # Two uses of one function may share its kernels, and a seeded kernel would then draw for both.
        if self._keeps_state or not all(isinstance(each, _Shareable) for each in self._callees.values()):
            return self._registered(AtomicFunction)
        encoded = definition.SerializeToString(deterministic=True)
        found = _shared.get(key := hashlib.sha256(encoded).digest())
        if found is None or not context.context().has_function(found.name):
            _shared.put(key, found := self._registered(_Shareable), len(encoded))
        return found

    def _registered(self, kind: type) -> Any:
        name = self._definition.signature.name = f"__inference_tfspeed_{ops.uid()}"
        context.ensure_initialized()
        context.context().add_function_def(self._definition)
        return kind(name, context.context(), None, list(self._callees.values()))


def _complete(node: Any, op_def: Any, types: Sequence[tf.DType]) -> None:
    """Add the attributes that the operands imply, and then those that have a default."""
    attrs, start = node.attr, 0
    for index, argument in enumerate(op_def.input_arg):
        count, rest = 1, len(types) - start - (len(op_def.input_arg) - index - 1)
        if argument.number_attr:
            if argument.number_attr not in attrs:
                attrs[argument.number_attr].i = rest
            count = attrs[argument.number_attr].i
        elif argument.type_list_attr:
            if argument.type_list_attr not in attrs:
                listed = [dtype.as_datatype_enum for dtype in types[start : start + rest]]
                attrs[argument.type_list_attr].list.CopyFrom(AttrValue.ListValue(type=listed))
            count = len(attrs[argument.type_list_attr].list.type)
        if argument.type_attr and count and argument.type_attr not in attrs:
            attrs[argument.type_attr].type = types[start].as_datatype_enum
        start += count
    if start != len(types):
        raise ValueError(f"{node.op} takes {start} operands, and was given {len(types)}")
    for attr in op_def.attr:
        if attr.name not in attrs and attr.HasField("default_value"):
            attrs[attr.name].CopyFrom(attr.default_value)


def _output_names(node: Any, op_def: Any) -> Iterator[str]:
    for output in op_def.output_arg:
        count = 1
        if output.number_attr:
            count = node.attr[output.number_attr].i
        elif output.type_list_attr:
            count = len(node.attr[output.type_list_attr].list.type)
        yield from (f"{node.name}:{output.name}:{index}" for index in range(count))

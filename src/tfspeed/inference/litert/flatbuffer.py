"""Read and tidy a .tflite file."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import flatbuffers  # type: ignore[import-untyped]
import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from tfspeed.internals.keras import model_graph

KERNEL_OPS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
TRANSPOSED_OPS = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")


def parse(content: bytes) -> Any:
    return flatbuffer_utils.read_model_from_bytearray(content)


def operators(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield each operator of the main graph with the name of its type."""
    for operator in model.subgraphs[0].operators or ():
        yield flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex), operator


def op_types(content: bytes) -> list[str]:
    return [kind for kind, _ in operators(parse(content))]


def operands(kind: str, operator: Any) -> tuple[int, int, int]:
    """Return the input, the kernel and the bias of a convolution or dense op. -1 stands for no bias."""
    inputs = [*operator.inputs, -1]
    # A transposed convolution starts with the shape of its result.
    return (inputs[2], inputs[1], inputs[3]) if kind in TRANSPOSED_OPS else (inputs[0], inputs[1], inputs[2])


def constant(model: Any, index: int) -> np.ndarray | None:
    tensor = model.subgraphs[0].tensors[index]
    data = model.buffers[tensor.buffer].data
    if index < 0 or data is None or flatbuffer_utils.type_to_name(tensor.type) != "FLOAT32":
        return None
    return np.frombuffer(data, np.float32).reshape(tensor.shape)


def layer_in(path: str, layers: Collection[str]) -> str | None:
    """Return the innermost layer in an op's path, or else, as in a SavedModel, the innermost scope."""
    return model_graph.layer_of(path, layers) or (path.split("/")[-2] if "/" in path else None)


def layer_of(model: Any, operator: Any) -> str:
    """Return the layer that an operator came from, in a file that `with_layer_names` has written."""
    return model.subgraphs[0].tensors[operator.outputs[0]].name.decode().rpartition(":")[0]


def with_layer_names(
    content: bytes, layers: Collection[str], inputs: Sequence[str], outputs: Sequence[str]
) -> bytes:
    """Put inputs and outputs in the model's order, and name each op's result `layer:number`."""
    # The converter shuffles the first, and its names run to kilobytes and say nothing of an output's layer.
    model = parse(content)
    main, [signature] = model.subgraphs[0], model.signatureDefs
    for side, names in (("inputs", inputs), ("outputs", outputs)):
        entries = {entry.name.decode(): entry for entry in getattr(signature, side)}
        setattr(signature, side, [entries[name] for name in names])
        setattr(main, side, [entries[name].tensorIndex for name in names])
    owners = dict(zip(main.inputs, inputs, strict=True))
    output_names = dict(zip(main.outputs, outputs, strict=True))
    for _, operator in operators(model):
        for index in operator.outputs or ():
            # A fused op lists all that went into it. Its kernel's layer says more than its activation's.
            paths = main.tensors[index].name.decode().split(";")
            paths.sort(key=lambda path: not re.search(r"/(convolution|depthwise|MatMul)[^/]*$", path))
            owners[index] = layer_in(paths[0], layers) or output_names.get(index, "other")
    for place, graph in enumerate(model.subgraphs):
        for index, tensor in enumerate(graph.tensors):
            tensor.name = (f"{place}.{index}" if place else f"{owners.get(index, '')}:{index}").encode()
    return _serialized(model)


def with_signature_names(content: bytes) -> bytes:
    """Give the signature and the graph the same inputs and outputs, by the same names."""
    # The quantizer leaves the signature on the int8 form of an output that another op reads too.
    model = parse(content)
    main, [signature] = model.subgraphs[0], model.signatureDefs
    entries = (*signature.outputs, *signature.inputs)
    for entry, index in zip(entries, (*main.outputs, *main.inputs), strict=True):
        entry.tensorIndex, main.tensors[index].name = index, entry.name
    return _serialized(model)


class _SharingBuilder(flatbuffers.Builder):
    """Writes equal vectors once. Each int8 channel has two zero points of 8 bytes, and all are zero."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:
            self.Prep(16, x.nbytes)  # the schema asks this of weights, and its Python code forgets
            return super().CreateNumpyVector(x)
        key = (x.dtype.str, x.tobytes())
        if key not in self._written:
            self._written[key] = super().CreateNumpyVector(x)
        return self._written[key]


def _serialized(model: Any) -> bytes:
    for buffer in model.buffers:
        if buffer.data is not None:
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    builder = _SharingBuilder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def multiply_adds(content: bytes, tensor_shapes: Callable[[], Mapping[int, Sequence[int]]]) -> int | None:
    """Count the multiply-adds of one call's convolutions and products, unless loops hide them."""
    model = parse(content)
    if len(model.subgraphs) > 1:
        return None
    shapes, total = tensor_shapes(), 0
    for kind, operator in operators(model):
        if kind in (*KERNEL_OPS, *TRANSPOSED_OPS, "CONV_3D", "BATCH_MATMUL"):
            given, kernel, _ = operands(kind, operator)
            result = shapes[operator.outputs[0]]
            if kind == "BATCH_MATMUL":
                total += math.prod(result) * shapes[given][-2 if operator.builtinOptions.adjX else -1]
            else:
                places = shapes[given] if kind in TRANSPOSED_OPS else result
                total += math.prod(places[:-1]) * math.prod(shapes[kernel])
    return total

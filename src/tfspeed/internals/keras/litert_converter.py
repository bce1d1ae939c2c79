"""Make LiteRT's converter handle the recurrent layers of a SavedModel from Keras 2."""

from pathlib import Path
from typing import Any

from tensorflow.core.protobuf import saved_model_pb2


def unmark_recurrent_layers(folder: Path) -> None:
    """Keep the converter from fusing an LSTM into one op, which carries its state over to the next call."""
    path = folder / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    for graph in saved.meta_graphs:
        for function in graph.graph_def.library.function:
            function.attr.pop("api_implements", None)
    path.write_bytes(saved.SerializeToString())


def assume_single_examples(converter: Any) -> None:
    """Take 1 for the open batch size of a restored loop, as the converter needs a number."""
    converter._experimental_default_to_single_batch_in_tensor_list_ops = True

"""`tfspeed.tune` works in the user's process, where nothing stands between a trial and the files."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfspeed

WRITERS = {
    "write_file": lambda path: tf.io.write_file(path, "new"),
    "print": lambda path: tf.print("new", output_stream=f"file://{path}"),
    "save": lambda path: tf.raw_ops.SaveV2(
        prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1]
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_pipeline_that_writes_gets_no_trials(tmp_path, writer):
    (log := tmp_path / "log").write_text("old")

    def logged(x):
        WRITERS[writer](str(log))
        return x, x

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensor_slices(np.ones((8, 1), "float32")).map(logged).batch(4)
    with pytest.raises(ValueError, match="would write the pipeline's files"):
        tfspeed.tune(model, data, plan=None)
    assert (log.read_text(), list(tmp_path.glob("log*"))) == ("old", [log])

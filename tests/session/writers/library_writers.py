"""Saves a value with TensorFlow, both Kerases, h5py, Arrow and NumPy, and prints what it reads back."""

import os
import sys

import h5py
import keras
import numpy as np
import pyarrow.parquet
import tensorflow as tf
import tf_keras

gfile = tf.io.gfile


@tf.function
def write_in_graph(name, text):
    tf.io.write_file(name, text)


def save_and_load(out, value):
    """Gives what each reader sees, all of which must be `value`."""
    gfile.makedirs(f"{out}/cleared/inner")
    gfile.rmtree(f"{out}/cleared")
    gfile.makedirs(f"{out}/cleared/inner")
    with gfile.GFile(f"{out}/cleared/inner/{value}", "w") as file:
        file.write(str(value))
    gfile.copy(f"{out}/cleared/inner/{value}", f"{out}/copy", overwrite=True)
    gfile.rename(f"{out}/copy", f"{out}/moved", overwrite=True)
    yield from gfile.listdir(f"{out}/cleared/inner")
    yield from (name.removeprefix(f"{out}/cleared/inner/") for name in gfile.glob(f"{out}/cl*/inner/*"))
    yield gfile.GFile(f"{out}/moved").read()
    tf.io.write_file(f"{out}/op", str(value))
    yield tf.io.read_file(f"{out}/op")
    with tf.io.TFRecordWriter(f"{out}/records") as records:
        records.write(str(value))
    yield from tf.data.TFRecordDataset([f"{out}/records"])
    checkpoint = tf.train.Checkpoint(weight=tf.Variable(value))
    tf.train.CheckpointManager(checkpoint, f"{out}/steps", max_to_keep=1).save(value)
    checkpoint.write(f"{out}/best")
    for prefix in (tf.train.latest_checkpoint(f"{out}/steps"), f"{out}/best"):
        checkpoint.weight.assign(0)
        checkpoint.read(prefix).expect_partial()
        yield checkpoint.weight.numpy()
    if "://" in out:
        return

    write_in_graph(tf.constant(f"{out}/graph"), str(value))
    yield from tf.data.Dataset.list_files(f"{out}/gra*").map(lambda name: tf.io.read_file(name))
    tf.data.Dataset.from_tensors(value).save(f"{out}/dataset")
    yield from tf.data.Dataset.load(f"{out}/dataset")
    yield from tf.data.Dataset.from_tensors(value).cache(f"{out}/cache{value}")
    with tf.summary.create_file_writer(f"{out}/logs").as_default():
        tf.summary.write("loss", value, step=0)
    tf.print(value, output_stream=f"file://{out}/printed")
    yield gfile.GFile(f"{out}/printed").read().split()[-1]

    for library, names in ((keras, ["3.keras", "3.h5"]), (tf_keras, ["2.keras", "2.h5", "saved_model"])):
        bias = library.initializers.Constant(value)
        model = library.Sequential([library.Input([1]), library.layers.Dense(1, bias_initializer=bias)])
        for name in names:
            model.save(f"{out}/{name}")
            yield library.models.load_model(f"{out}/{name}").get_weights()[1][0]
    with h5py.File(f"{out}/table.h5", "a") as table:
        table.attrs["last"] = value
    with h5py.File(f"{out}/table.h5") as table:
        yield table.attrs["last"]
    pyarrow.parquet.write_table(pyarrow.table({"last": [value]}), f"{out}/table.parquet")
    yield pyarrow.parquet.read_table(f"{out}/table.parquet")["last"][0].as_py()
    if not os.path.exists(f"{out}/array"):
        np.zeros(1, "uint8").tofile(f"{out}/array")
    np.memmap(f"{out}/array", mode="r+")[:] = value
    yield np.fromfile(f"{out}/array", "uint8")[0]


def main(value, *folders):
    for out in folders:
        print(*(int(np.array(seen).item()) for seen in save_and_load(out, value)))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])

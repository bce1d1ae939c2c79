"""Transfer learning's input in the manner of Keras's guides: preprocessing layers, called in a map.

Pictures are resized one by one and batched. Then each batch goes through six random layers and is rescaled.
"""

import keras
import tensorflow as tf

from benchmarks.production import data

COUNT, BATCH, SIDE = 384, 32, 224
FEATURES = {
    "image/encoded": tf.io.FixedLenFeature((), tf.string),
    "image/class/label": tf.io.FixedLenFeature((), tf.int64),
}


def build() -> tf.data.Dataset:
    resize = keras.layers.Resizing(SIDE, SIDE)
    layers = [
        keras.layers.RandomFlip("horizontal"),
        keras.layers.RandomRotation(0.1),
        keras.layers.RandomZoom(0.2),
        keras.layers.RandomTranslation(0.1, 0.1),
        keras.layers.RandomContrast(0.2),
        keras.layers.RandomBrightness(0.2),
        keras.layers.Rescaling(1 / 127.5, offset=-1),
    ]

    def load(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        parsed = tf.io.parse_single_example(record, FEATURES)
        return resize(tf.io.decode_jpeg(parsed["image/encoded"], channels=3)), parsed["image/class/label"]

    def augment(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for layer in layers:
            images = layer(images)
        return images, labels

    records = tf.data.TFRecordDataset(data.imagenet_records(COUNT), num_parallel_reads=tf.data.AUTOTUNE)
    dataset = records.shuffle(8 * BATCH).map(load, tf.data.AUTOTUNE).batch(BATCH)
    return dataset.map(augment, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)

"""An input-bound loop over the photos in ./photos. It prints a digest of all that it read."""

import hashlib

import tensorflow as tf


def prepare(path):
    image = tf.io.decode_jpeg(tf.io.read_file(path), 3)
    return tf.cast(tf.image.resize(image, [96, 96], "area"), tf.uint8)


dataset = tf.data.Dataset.list_files("photos/*/*.jpg", seed=1).map(prepare).batch(16)
digest = hashlib.sha256()
for _ in range(30):
    for batch in dataset:
        digest.update(batch.numpy())
print(digest.hexdigest())

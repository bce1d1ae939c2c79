"""Cross-validation as people write it: new datasets and a new model for each fold.

It prints its greatest resident memory so far, in bytes, after each fold.
"""

import resource
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

FOLDS, EPOCHS, SIDE = 30, 4, 160

paths = np.array(sorted(map(str, Path(sys.argv[1]).glob("*/*.jpg"))))[::2]
names, labels = np.unique([Path(path).parent.name for path in paths], return_inverse=True)


def load(path, label):
    image = tf.io.decode_jpeg(tf.io.read_file(path), 3)
    return tf.image.resize(image, [SIDE, SIDE], antialias=True) / 255, label


def dataset(chosen):
    return (
        tf.data.Dataset.from_tensor_slices((paths[chosen], labels[chosen])).shuffle(1000).map(load).batch(32)
    )


for fold in range(FOLDS):
    held_out = np.arange(len(paths)) % FOLDS == fold
    layers = [keras.layers.AveragePooling2D(32), keras.layers.Flatten(), keras.layers.Dense(len(names))]
    model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(dataset(~held_out), validation_data=dataset(held_out), epochs=EPOCHS, shuffle=False, verbose=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(peak if sys.platform == "darwin" else peak * 1024, flush=True)

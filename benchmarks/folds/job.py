"""Cross-validation as people write it: new datasets and a new model for each fold.

It prints its greatest resident memory so far, in bytes, after each fold. Each fold scales its pictures
in its own way, so that no two can share a cache.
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


def load(path, label, scale):
    image = tf.io.decode_jpeg(tf.io.read_file(path), 3)
    return tf.image.resize(image, [SIDE, SIDE], antialias=True) / scale, label


def dataset(chosen, fold):
    examples = tf.data.Dataset.from_tensor_slices((paths[chosen], labels[chosen])).shuffle(1000)
    return examples.map(lambda path, label: load(path, label, 255 + fold)).batch(32)


for fold in range(FOLDS):
    held_out = np.arange(len(paths)) % FOLDS == fold
    layers = [keras.layers.AveragePooling2D(32), keras.layers.Flatten(), keras.layers.Dense(len(names))]
    model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    training, validation = dataset(~held_out, fold), dataset(held_out, fold)
    model.fit(training, validation_data=validation, epochs=EPOCHS, shuffle=False, verbose=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(peak if sys.platform == "darwin" else peak * 1024, flush=True)

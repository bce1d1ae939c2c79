"""Classify Fashion-MNIST, slowly and with one silent mistake. docs/tutorial.md mends both.

Run it from the folder that holds examples/.
"""

import keras
import numpy as np
import tensorflow as tf

EPOCHS = 20
keras.utils.set_random_seed(0)
with np.load("examples/data/fashion_mnist.npz") as data:
    images, labels = data["images"], data["labels"]
held_out = len(labels) // 6
x_test, y_test = images[:held_out].astype("float32") / 255, labels[:held_out]


def augment(image, label):
    image = tf.cast(image, tf.float32) / 255
    image = tf.image.resize_with_crop_or_pad(image, 30, 30)
    image = tf.image.random_crop(image, [28, 28, 1])
    image = tf.image.random_flip_left_right(image)
    return tf.image.random_brightness(image, 0.05), label


rows = tf.data.Dataset.from_tensor_slices((images[held_out:], labels[held_out:]))
rows.shuffle(len(rows))
batches = rows.map(augment).batch(32)

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(16, 4, strides=3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(batches, epochs=EPOCHS, validation_data=(x_test, y_test), shuffle=False, verbose=0)
print(f"final loss: {history.history['loss'][-1]:.6f}")
print(f"final accuracy: {history.history['val_accuracy'][-1]:.4f}")
model.save("model.keras")
np.savez("test.npz", x=x_test, y=y_test)

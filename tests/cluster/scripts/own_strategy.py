"""A script written for MultiWorkerMirroredStrategy, which Keras 3's `fit` cannot run by itself."""

import json

import keras
import numpy as np
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
x = np.linspace(-1, 1, 48, dtype="float32").reshape(16, 3)
y = x.sum(1)
with strategy.scope():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
data = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
writers = [keras.callbacks.CSVLogger("log.csv", append=True), keras.callbacks.ModelCheckpoint("last.keras")]
model.fit(data, epochs=2, validation_data=data, callbacks=writers, shuffle=False, verbose=0)
results = {
    "replicas": model.distribute_strategy.num_replicas_in_sync,
    "weights": model.get_weights(),
    "evaluated": model.evaluate(x, y, batch_size=8, verbose=0),
    "predicted": model.predict(x[:13], batch_size=8, verbose=0),
}
shuffled = strategy.distribute_datasets_from_function(
    lambda _: tf.data.Dataset.range(99).shuffle(99).batch(20)
)
print("RESULT", json.dumps(["draws", [np.random.rand(), next(iter(shuffled)).values[0].numpy().tolist()]]))
print("RESULT", json.dumps(["own", results], default=lambda array: array.tolist()))

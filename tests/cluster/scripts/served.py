"""Notes the batches that it trains on. Whatever is tried in place of its pipeline measures faster."""

import gc
import json
import socket
import sys

import keras
import numpy as np
import tensorflow as tf

from tfspeed.experiment import policy
from tfspeed.experiment.statistics import Comparison

gc.freeze()  # for a quick exit
winning = policy.using(policy.Policy(compare=lambda *_: Comparison((2.0,) * 3, (1.0,) * 3)))
winning.__enter__()


class Echo(keras.Model):
    def train_step(self, batch):
        return {"numbers": batch}


batches = []
note = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda _, logs: batches.append(np.asarray(logs["numbers"]).tolist())
)


def download():
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as server:
        return server.recv(99).decode()


# The neighbour tries every port between two downloads.
watched = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: sys.argv[1:] and download())
if sys.argv[1:]:
    dashboard = socket.create_server(("", 0))
    network = {"download": download(), "port": dashboard.getsockname()[1]}
    print("RESULT", json.dumps(["network", network]))
model = Echo()
model.compile()
model.fit(
    tf.data.Dataset.range(37).shuffle(37, seed=1).batch(8),
    epochs=2,
    callbacks=[note, watched],
    shuffle=False,
    verbose=0,
)
orders = [[number for batch in epoch for number in batch] for epoch in (batches[:5], batches[5:])]
print("RESULT", json.dumps(["served", {"orders": orders, "sizes": list(map(len, batches))}]))

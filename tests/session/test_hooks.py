"""Real scripts under `tfspeed run`. The clock is taken out: every candidate counts as faster."""

import json
import os
import subprocess
import sys

from support import forking

LAUNCHER = """
from support.policies import KEEPS_ALL
from tfspeed.cli import main
from tfspeed.experiment import policy

with policy.using(KEEPS_ALL):
    main()
"""
PREAMBLE = """
import keras, numpy as np, tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
keras.utils.set_random_seed(1)
ROWS = np.random.random((90, 4)).astype("float32")

def data(size):
    rows = tf.data.Dataset.from_tensor_slices(ROWS).shuffle(90)
    return rows.map(lambda x: (x + tf.random.normal([4]), tf.reduce_sum(x))).batch(size)

def model():
    made = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    made.compile("sgd", "mse")
    return made

def show(name, value):
    print(name, np.round(float(np.sum(value)), 3))
"""


def afresh(command, cwd, env):
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


def run_both(tmp_path, body, run):
    (tmp_path / "train.py").write_text(PREAMBLE + body)
    (tmp_path / "launch.py").write_text(LAUNCHER)
    options = [
        "--verbose",
        "--json",
        "report.json",
        "--budget",
        "600",
        "--skip",
        "fuse,parallel-map,read-ahead,prefetch,gather-rows,steps-per-execution,xla",
    ]
    environment = {**os.environ, "COLUMNS": "200", "PYTHONPATH": os.pathsep.join(sys.path)}
    jobs = (
        forking.run([sys.executable, tmp_path / "train.py"], tmp_path, environment),
        run([sys.executable, "launch.py", "run", *options, "train.py"], tmp_path, environment),
    )
    plain, ours = ((job.stdout, job.stderr, job.returncode) for job in jobs)
    return plain, ours, json.loads((tmp_path / "report.json").read_text())


def test_every_kind_of_reader_gets_the_same_data_from_a_rewritten_pipeline(tmp_path):
    body = """
training = data(2)
show("peek", next(iter(training))[0])
for x, y in training.take(1):
    show("take", x)
for x, y in data(3):
    break
net = model()
history = net.fit(training, validation_data=data(4), epochs=2, verbose=0).history
show("fit", history["loss"] + history["val_loss"])
show("again", net.fit(training, epochs=1, verbose=0).history["loss"])
show("evaluate", net.evaluate(data(5), verbose=0))
show("predict", net.predict(x=data(6), verbose=0))

looped = data(7)
for epoch in range(2):
    show("loop", sum(x[0, 0] for x, y in looped))

@tf.function
def total(batches):
    result = 0.0
    for x, y in batches:
        result += x[0, 0]
    return result

show("argument", total(data(8)))

captured = data(9)

@tf.function
def total_of_captured():
    result = 0.0
    for x, y in captured:
        result += x[0, 0]
    return result

show("captured", total_of_captured())

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for spread in (
    strategy.experimental_distribute_dataset(data(10)),
    strategy.distribute_datasets_from_function(lambda _: data(11)),
):
    show("distributed", [part[0, 0] for x, y in spread for part in x.values if len(part)])
with strategy.scope():
    net = model()
show("mirrored", net.fit(data(12), epochs=2, verbose=0).history["loss"])
"""
    plain, ours, report = run_both(tmp_path, body, forking.run)
    assert (plain[2], ours[2]) == (0, 0), ours[1]
    assert ours[0] == plain[0]
    uses = [
        "fit",
        "validation",
        "evaluate",
        "predict",
        "loop",
        "loop",
        "loop",
        "distribution",
        "distribution",
        "fit",
    ]
    expected = [
        (use, f"slices | shuffle(90) | batch({size}) | map")
        for use, size in zip(uses, [2, *range(4, 13)], strict=True)
    ]
    assert [(pipeline["use"], pipeline["after"]) for pipeline in report["pipelines"]] == expected
    # The policy makes each batch seem to take the input a quarter of an hour.
    assert report["bottleneck"] == "input"
    assert {"rewrite": "batch-map", "outcome": "kept", "line": 12}.items() <= report["decisions"][0].items()
    assert "train.py:12" in ours[1]


def test_saved_iterators_forks_threads_and_tracebacks_are_as_under_python(tmp_path):
    body = """
import gc, multiprocessing, os, signal, sys, threading

def manager(**things):
    return tf.train.CheckpointManager(tf.train.Checkpoint(**things), f"saved{os.getpid()}", 1)

def train():
    batches = iter(tf.data.Dataset.range(90).shuffle(90).map(lambda n: n * 2).batch(4).repeat())
    for step in range(12):
        show("batch", next(batches))
        if step == 3:
            saver = manager(iterator=batches)
            saver.save()
        if step == 8:
            saver.restore_or_initialize()

train()
unordered = iter(tf.data.Dataset.range(90).map(lambda n: n * 2, 2, deterministic=False).batch(90).repeat())
for step in range(12):
    next(unordered)
manager(iterator=unordered).save()
# With an iterator of its own still alive, a child of plain Python hangs too.
del unordered
gc.collect()
rows = tf.data.Dataset.from_tensor_slices(ROWS).map(lambda x: x * 2).batch(9)
for epoch in range(4):
    show("epoch", sum(np.sum(batch) for batch in rows))
@tf.function
def total(batches):
    return batches.ignore_errors().reduce(0.0, lambda sum, x: sum + tf.reduce_sum(x))

texts = tf.data.Dataset.from_tensor_slices(["1"] * 5 + ["n/a"] + ["1"] * 90).map(tf.strings.to_number)
show("total", total(texts.repeat(2).batch(4)))
# As grouped steps do, which plain Python does not run.
if "tfspeed" in sys.modules:
    step = tf.function(lambda batches: batches.get_next_as_optional().has_value())
    step(iter(rows))
sys.stdout.flush()
if (child := os.fork()) == 0:
    signal.alarm(60)
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
process = multiprocessing.get_context("fork").Process(target=sys.exit, args=(5,))
process.start()
process.join()
print(process.exitcode)
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join(60)
print(threading.active_count())

class Broken(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        raise KeyError("mine")

model().fit(data(2), callbacks=[Broken()], verbose=0)
"""
    plain, ours, report = run_both(tmp_path, body, afresh)
    assert (ours[0], ours[2]) == (plain[0], 1)
    assert plain[0].split()[-3:] == ["7", "5", "1"]
    rewritten = [pipeline["after"] != pipeline["before"] for pipeline in report["pipelines"]]
    assert rewritten == [True, False, True, True]
    assert [d["pipeline"] for d in report["decisions"] if d["code"] == "read-as-written"] == [0, 1]
    # The plain run is a fork, with the server's frames above the script's.
    frames = plain[1][plain[1].index(f'  File "{tmp_path}/train.py"') : plain[1].index("KeyError: 'mine'")]
    shown = ours[1][ours[1].index("Traceback") : ours[1].index("KeyError: 'mine'")]
    assert shown == f"Traceback (most recent call last):\n{frames}"

"""Whole trainings composed at random, which give everything that their script could observe."""

import random
import warnings

import keras
import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset


class Script:
    """The same seed makes the same script. `notes` is what its Python has seen."""

    def __init__(self, seed, inputs=None, share_of_xla=0.15):
        self.dice = dice = random.Random(seed)
        self.notes, self.lookups, self.rows = [], [], dice.choice([72, 75, 80])
        self.heads, self.has_classes = dice.choice([1, 1, 2]), dice.random() < 0.4
        self.uses_xla = dice.random() < share_of_xla  # the script's own setting
        self.kinds = {
            "input": dice.choice(inputs or INPUTS),
            "effects": dice.sample(HARMLESS, dice.randrange(3)) + dice.sample(RISKY, dice.random() < 0.45),
            "metric": dice.choice([None, "mae", "mae", counted_resets, python_rows]),
            "callbacks": dice.sample(CALLBACKS, dice.randrange(3)),
            "between": [dice.choice(BETWEEN) for _ in range(dice.random() < 0.4)],
        }
        self.seeding = dice.choice([keras.utils.set_random_seed, random.seed])
        self.has_bad_label = self.has_classes and dice.random() < 0.2

    def __repr__(self):
        names = keras.tree.map_structure(lambda part: getattr(part, "__name__", part), self.kinds)
        return f"{names}, {self.heads} heads, classes: {self.has_classes}, own XLA: {self.uses_xla}"

    def run(self, fit):
        """`fit(model, **arguments)` trains, and gives the history."""
        tf.random.set_seed(None)
        self.seeding(1)
        np.random.seed(1)
        self.x = np.random.normal(size=(self.rows, 6, 2)).astype("float32")
        self.y = np.random.randint(3, size=self.rows) if self.has_classes else self.x[:, 0, :1].copy()
        self.weights, self.strength, self.size = np.ones(self.rows, "float32"), 0.1, 4
        model, histories = self._model(), []
        callbacks = [make(self, model) for make in self.kinds["callbacks"]]
        for between in (None, *self.kinds["between"]):
            if between is not None:
                between(self, model)
            if self.has_bad_label:
                self.y[-5] = 3
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                try:
                    arguments = self.kinds["input"](self)
                    histories.append(fit(model, **arguments, epochs=4, callbacks=callbacks, verbose=0))
                except tf.errors.OpError as error:
                    # What the failed step has already changed depends on TensorFlow's threads.
                    return {"error": type(error).__name__, "histories": histories}
            self.notes.append(sum("ran out" in str(warning.message) for warning in warned))
        return {
            "histories": histories,
            "variables": [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)],
            "outside": [np.asarray(look()) for look in self.lookups],
            "notes": self.notes,
            "streams": (random.random(), np.random.random()),
            "seeds": int(tf.random.uniform([], 0, 9999, tf.int32)) if self.seeding is not random.seed else 0,
        }

    def targets(self, y):
        return y if self.heads == 1 else (y, y)

    def _model(self):
        effects = [make(self) for make in self.kinds["effects"]]

        class Model(keras.Model):
            def train_step(self, data):
                x, *rest = data
                for effect in effects:
                    x = effect(x)
                logs = super().train_step((x, *rest))
                return {**logs, "sizes": tf.shape(x)} if adds_a_log else logs

        adds_a_log, given = self.dice.random() < 0.2, keras.Input((None, 2))
        hidden = keras.layers.Dense(3, "tanh", name="body")(keras.layers.GlobalAveragePooling1D()(given))
        if self.dice.random() < 0.2:
            hidden = keras.layers.Dropout(0.3)(hidden)
        if self.dice.random() < 0.2:
            hidden = keras.layers.Activation(self.dice.choice(["relu", "selu", distance]))(hidden)
        width = 3 if self.has_classes else 1
        heads = [keras.layers.Dense(width, name=name)(hidden) for name in "ab"[: self.heads]]
        model = Model(given, heads[0] if self.heads == 1 else tuple(heads))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if self.has_classes else "mse"
        metric = None if self.uses_xla and self.kinds["metric"] is python_rows else self.kinds["metric"]
        metric = metric(self) if callable(metric) else None if self.has_classes else metric
        self.compile = lambda: model.compile(
            keras.optimizers.SGD(0.02, momentum=0.5),
            [loss] * self.heads,
            metrics=metric and ([metric] if self.heads == 1 else [[metric], []]),
            jit_compile=self.uses_xla and not set(self.kinds["effects"]) & NOT_FOR_XLA,
        )
        self.compile()
        return model


def distance(x):
    """Its gradient is 0 / 0 in places, of which only XLA makes NaN."""
    kept = tf.cast(x > -0.9, x.dtype)
    return kept * tf.sqrt(kept * (x + 2))


def arrays(script):
    dice = script.dice
    extra = dice.choice([{}, {"sample_weight": script.weights}, {"validation_split": 0.1}])
    given = {"x": script.x, "y": script.targets(script.y), "batch_size": script.size}
    return {**given, "shuffle": dice.random() < 0.5, **extra}


def _examples(script):
    return Dataset.from_tensor_slices((script.x, script.targets(script.y)))


def shuffled(script):
    batches = _examples(script).shuffle(20, seed=3).batch(script.size)
    steps = script.dice.choice([{}, {"steps_per_epoch": 11}])
    return {"x": batches, "shuffle": False, **steps}


def endless(script):
    return {"x": _examples(script).repeat().batch(script.size), "shuffle": False, "steps_per_epoch": 13}


def _generated(script, passes, steps=None):
    """Each pass is a list of shapes."""

    def batches():
        for start, (rows, length) in enumerate(passes[next(started) % len(passes)]):
            yield script.x[start : start + rows, :length], script.targets(script.y[start : start + rows])

    started = iter(range(1000))
    target = tf.TensorSpec((None, *script.y.shape[1:]), script.y.dtype)
    spec = (tf.TensorSpec((None, None, 2)), script.targets(target))
    return {
        "x": Dataset.from_generator(batches, output_signature=spec),
        "shuffle": False,
        "steps_per_epoch": steps,
    }


def of_changing_length(script):
    lengths = [script.dice.randrange(5, 30) for _ in range(4)]
    return _generated(script, [[(script.size, 6)] * n for n in lengths], script.dice.choice([None, 12, 25]))


def of_mixed_shapes(script):
    dice = script.dice
    rows, lengths = dice.choice([[4, 4, 4, 2], [2, 3, 7], [4]]), dice.choice([[6], [6, 6, 3, 5]])
    return _generated(script, [[(dice.choice(rows), dice.choice(lengths)) for _ in range(22)]])


def py_dataset(script):
    x, y, size = script.x.copy(), script.y.copy(), script.size

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return -(-len(x) // size)

        def __getitem__(self, index):
            chosen = slice(index * size, (index + 1) * size)
            return x[chosen], script.targets(y[chosen])

    return {"x": Batches(), "shuffle": False}


INPUTS = [
    arrays,
    arrays,
    arrays,
    shuffled,
    endless,
    of_changing_length,
    of_changing_length,
    of_mixed_shapes,
    py_dataset,
]


def filtered(script):
    """Keras learns its length in the first epoch."""
    kept = _examples(script).shuffle(20, seed=3).filter(lambda x, _: x[0, 0] < 1)
    return {"x": kept.batch(script.size), "shuffle": False}


def from_bytes(script):
    """Its last map makes the batches larger, so it is cut. The map before it has seeded draws."""
    small = (script.x * 30 + 128).clip(0, 255).astype("uint8")
    examples = Dataset.from_tensor_slices((small, script.targets(script.y))).shuffle(30, seed=3)
    flip = keras.random.SeedGenerator(2) if script.dice.random() < 0.5 else 2
    draw = keras.random.uniform if flip != 2 else tf.random.uniform
    if flip != 2:
        script.lookups.append(flip.state.numpy)
    flipped = examples.map(lambda x, y: (tf.where(draw([], seed=flip) < 0.5, x[::-1], x), y))
    batches = flipped.batch(script.size).map(lambda x, y: (tf.tile(x, [1, 8, 1]), y))
    return {"x": batches.map(lambda x, y: (tf.cast(x, tf.float32) / 64 - 2, y)), "shuffle": False}


def with_shared_weight(script):
    """One part has a fixed size, also in a short batch."""
    batches = _examples(script).batch(script.size).map(lambda x, y: (x, y, tf.ones([1])))
    return {"x": batches, "shuffle": False}


# Those that a thread may read ahead.
DATASETS = [shuffled, endless, filtered, from_bytes, from_bytes, with_shared_weight]


def outside_variable(script):
    count = tf.Variable(0.0)
    script.lookups.append(count.numpy)
    return lambda x: x + tf.sin(count.assign_add(1.0))


def counts_traces(script):
    def effect(x):
        script.notes.append(("traced", tuple(x.shape)))
        return x + 0.01 * len(script.notes)

    return effect


def python_constant(script):
    return lambda x: x * (1 + script.strength) + np.float32(np.random.random())


def static_size(script):
    return lambda x: x + 0.1 * (x.shape[0] or 9)


def generator(script):
    draws = tf.random.Generator.from_seed(5)
    script.lookups.append(draws.state.numpy)
    return lambda x: x + draws.normal(tf.shape(x))


def keras_draws(script):
    seeds = keras.random.SeedGenerator()
    script.lookups.append(seeds.state.numpy)
    return lambda x: x + keras.random.normal(tf.shape(x), seed=seeds)


def stateless_draws(script):
    return lambda x: x + tf.random.stateless_normal(tf.shape(x), [1, 2])


def gathers(script):
    table = tf.constant([0.0, 0.1, 0.2, 0.3])
    # An index above 3 is rare, so it mostly comes after the search.
    scale = script.dice.choice([0.5, 1.3])
    return lambda x: x + tf.gather(table, tf.cast(tf.abs(x) * scale, tf.int32))


def seeded_draws(script):
    return lambda x: x + tf.random.normal(tf.shape(x), seed=4)


def second_iterator(script):
    numbers = iter(Dataset.range(10**6))
    script.lookups.append(numbers.get_next)
    return lambda x: x + tf.sin(tf.cast(next(numbers), tf.float32))


def mutable_table(script):
    table, key = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), tf.constant(0, tf.int64)
    script.lookups.append(lambda: table.lookup(key))

    def effect(x):
        table.insert(key, table.lookup(key) + 1)
        return x

    return effect


def queue(script):
    held = tf.queue.FIFOQueue(10**6, tf.int32, shapes=[()])
    script.lookups.append(held.size)

    def effect(x):
        held.enqueue(1)
        return x

    return effect


def stateless_python(script):
    def note(x):
        script.notes.append("called")
        return x

    return lambda x: tf.ensure_shape(tf.numpy_function(note, [x], tf.float32, stateful=False), x.shape)


def asserts(script):
    def effect(x):
        tf.debugging.assert_less(x, limit)
        return x

    limit = script.dice.choice([3.0, 99.0])
    return effect


def inner_function(script):
    return tf.function(outside_variable(script), autograph=False)


def rounds_at_an_edge(script):
    return lambda x: x + tf.sqrt(1 - tf.where(x > 1.5, 255.0, 0.0) / 255)


HARMLESS = [outside_variable, counts_traces, python_constant, static_size, inner_function, rounds_at_an_edge]
NOT_FOR_XLA = {seeded_draws, second_iterator, mutable_table, queue, stateless_python}
RISKY = [generator, keras_draws, stateless_draws, gathers, asserts]
RISKY += sorted(NOT_FOR_XLA, key=lambda effect: effect.__name__)


def counted_resets(script):
    class Counted(keras.metrics.Mean):
        def update_state(self, y, prediction, sample_weight=None):
            super().update_state(prediction)

        def reset_state(self):
            script.notes.append("reset")
            super().reset_state()

    return Counted(name="counted")


def python_rows(script):
    rows = []

    class Seen(keras.metrics.Metric):
        def update_state(self, y, prediction, sample_weight=None):
            tf.numpy_function(lambda y: rows.extend(y.tolist()), [y], [])

        def result(self):
            return tf.reshape(tf.numpy_function(lambda: np.float32(len(rows)), [], tf.float32), [])

        def reset_state(self):
            rows.clear()

    return Seen(name="seen")


def _at(script, hook, action):
    when = script.dice.randrange(3)
    return keras.callbacks.LambdaCallback(**{hook: lambda epoch, logs: action() if epoch >= when else None})


def edits_arrays(script, model):
    name = script.dice.choice(["x", "y", "weights", "weights"])

    def edit():
        getattr(script, name)[40:] = 0

    return (
        _at(script, script.dice.choice(["on_epoch_begin", "on_epoch_end"]), edit)
        if (script.kinds["input"] is arrays)
        else keras.callbacks.Callback()
    )


def changes_a_constant(script, model):
    return _at(script, "on_epoch_begin", lambda: setattr(script, "strength", script.strength + 0.1))


def freezes(script, model):
    return _at(script, "on_epoch_begin", lambda: setattr(model.get_layer("body"), "trainable", False))


def stops(script, model):
    hook = script.dice.choice(["on_epoch_begin", "on_epoch_end"])
    return _at(script, hook, lambda: setattr(model, "stop_training", True))


def trains_a_batch(script, model):
    return _at(
        script, "on_epoch_end", lambda: model.train_on_batch(script.x[:5], script.targets(script.y[:5]))
    )


def recompiles(script, model):
    def recompile(epoch, logs):
        if epoch == 1:
            script.compile()
            model.make_train_function()

    return keras.callbacks.LambdaCallback(on_epoch_end=recompile)


def wraps_the_train_function(script, model):
    def wrap():
        inner = model.train_function
        model.train_function = lambda iterator: inner(iterator)

    return _at(script, "on_epoch_end", wrap)


def schedules(script, model):
    return keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (1 + epoch))


def notes_steps(script, model):
    def note(*_, **__):
        script.notes.append(int(model.optimizer.iterations))

    hook = script.dice.choice(["on_train_batch_begin", "on_epoch_end", "on_epoch_end"])
    return keras.callbacks.LambdaCallback(**{hook: note})


CALLBACKS = [
    edits_arrays,
    edits_arrays,
    changes_a_constant,
    freezes,
    stops,
    trains_a_batch,
    recompiles,
    wraps_the_train_function,
    schedules,
    notes_steps,
]


def same_again(script, model):
    script.strength += 0.5


def another_batch_size(script, model):
    script.size, script.strength = 3, script.strength + 0.5


def frozen(script, model):
    model.get_layer("body").trainable, script.size = False, script.dice.choice([4, 3])


BETWEEN = [same_again, another_batch_size, another_batch_size, frozen]

"""Datasets that do the same work share the compiler's results, and each still gives its own elements."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import apply, assert_same_elements, compiled, slices

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.backend.emit import define
from tfspeed.compiler.backend.write import write
from tfspeed.compiler.ir.places import place_of_op
from tfspeed.compiler.ir.read import trace
from tfspeed.internals.graph import graphs, grappler
from tfspeed.internals.graph.memo import Memo

ROWS = np.arange(21, dtype="float32").reshape(7, 3)


def trial(scale=2.0, offset=(1.0, 2.0, 3.0), axis=0, seed=None, size=3, variable=None):
    captured = tf.constant(offset)

    def change(x):
        x = tf.cumsum(x * scale + captured, axis, reverse=axis < 0)
        x = x if variable is None else x + variable
        return x if seed is None else x + tf.random.uniform([3], seed=seed)

    return slices(ROWS).map(change).batch(size)


def repeated(build):
    for _ in range(2):
        apply("batch-map", build())


def test_work_that_recurs_is_neither_optimized_nor_traced_nor_compared_again(monkeypatch):
    repeated(trial)
    for owner, name in ((graphs, "trace"), (grappler, "optimized"), (Prober, "for_comparing")):
        monkeypatch.setattr(owner, name, None)
    assert_same_elements(apply("batch-map", trial()), trial())
    assert_same_elements(apply("batch-map", trial(size=4), verify=False), trial(size=4))


@pytest.mark.parametrize("other", [{"scale": 3.0}, {"offset": (1.0, 2.0, 4.0)}, {"axis": -1}, {"size": 2}])
def test_work_that_differs_in_one_thing_is_compared_and_gives_its_own_elements(other, monkeypatch):
    repeated(trial)
    probes, for_comparing = [], Prober.for_comparing
    monkeypatch.setattr(Prober, "for_comparing", lambda *given: probes.append(1) or for_comparing(*given))
    fast = apply("batch-map", trial(**other))
    assert probes
    assert fast.shape == "slices | batch({}) | map".format(other.get("size", 3))
    assert_same_elements(fast, trial(**other))


def test_equal_work_reads_its_own_variable_and_keeps_nothing_alive():
    held = []
    for value in range(3):
        variable = tf.Variable([float(value)] * 3)
        written = trial(variable=variable)
        assert_same_elements(apply("batch-map", written), written)
        held += [weakref.ref(part) for part in (variable, variable.handle, written)]
    del variable, written
    gc.collect()
    assert [part() for part in held] == [None] * len(held)


def test_equal_seeded_work_draws_as_two_written_datasets_do():
    seeds = (5, 5, 5, 6)
    fast = tuple(apply("batch-map", trial(seed=seed), verify=False) for seed in seeds)
    written = tuple(trial(seed=seed) for seed in seeds)
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    assert_same_elements(*(tf.data.Dataset.zip(each).with_options(options) for each in (fast, written)))


def test_equal_work_on_another_line_is_reported_there(tmp_path):
    def lines(blank):
        (script := tmp_path / f"job{blank}.py").write_text("\n" * blank + "f = lambda x: x * 7 - 1")
        exec(compile(script.read_text(), str(script), "exec"), names := {})
        dataset = slices(ROWS).map(tf.autograph.experimental.do_not_convert(names["f"])).batch(3)
        places = map(place_of_op, compiled("batch-map", dataset).root.function.ops)
        return {(place.file, place.line) for place in places if place}

    assert [lines(n) for n in range(3)] == [{(str(tmp_path / f"job{n}.py"), n + 1)} for n in range(3)]


def test_a_written_function_orders_its_state_as_a_traced_one_does():
    first, second = tf.Variable(1), tf.Variable(2)

    def body(x):
        before = first + second
        first.assign_add(x)
        tf.print(x)
        tf.debugging.Assert(x > 0, [x])
        second.assign(first + 1)
        return [before + tf.random.uniform([], 0, 9, tf.int32)]

    function = trace(body, [tf.TensorSpec([], tf.int32)]).with_trace(None)

    def order(traced):
        definition = traced.definition.cached_definition
        types = {node.name: node.op for node in definition.node_def}
        waits = [(n.op, types[name[1:]]) for n in definition.node_def for name in n.input if name[0] == "^"]
        return sorted(set(waits)), sorted(types[name] for name in definition.control_ret)

    (waits, must_run), (traced_waits, traced_must_run) = order(write(function)), order(define(function))
    assert set(waits) >= set(traced_waits) > {("AssignAddVariableOp", "ReadVariableOp")}
    assert must_run == traced_must_run


def test_compiling_in_a_thread_is_undisturbed_by_seeds_and_new_sessions():
    datasets, fast = [trial(scale=float(n), seed=n + 1) for n in range(2)], []
    thread = threading.Thread(target=lambda: fast.extend(apply("batch-map", each) for each in datasets))
    tf.random.set_seed(3)
    expected = tf.random.uniform([]).numpy()
    thread.start()
    while thread.is_alive():
        keras.backend.clear_session(free_memory=False)
        tf.random.set_seed(3)
        thread.join(0.02)
        assert tf.random.uniform([]).numpy() == expected
    tf.random.set_seed(None)
    assert len(fast) == len(datasets)
    for ours, theirs in zip(fast, datasets, strict=True):
        assert_same_elements(ours, theirs)


def test_a_memo_drops_what_has_gone_unused_the_longest():
    memo = Memo(most_entries=3, most_bytes=10)
    for key in "abc":
        memo.put(key, key, size=3)
    memo.get("a")
    memo.put("d", "d", size=3)
    memo.put("huge", "huge", size=11)
    assert [memo.get(key) for key in ("a", "b", "c", "d", "huge")] == ["a", None, "c", "d", None]

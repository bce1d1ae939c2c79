"""What is measured, and that measuring changes nothing. How well it is measured is the benchmark's job."""

import itertools
import json
import random
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, slices

import tfspeed
from tfspeed.adapters import inputs, state
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import label
from tfspeed.diagnosis.profile import measure, rates, stage_costs, tracing
from tfspeed.experiment.budget import Budget
from tfspeed.internals.keras import model_graph
from tfspeed.report.parts.profile import Profile, StageCost

X = np.random.default_rng(0).random((64, 4), "float32")
Y = X.sum(1)


def network():
    model = keras.Sequential([keras.Input([4]), keras.layers.Dropout(0.5), keras.layers.Dense(1, name="out")])
    model.compile("adam", "mse")
    return model


def test_explaining_leaves_the_training_and_the_files_as_they_were(tmp_path):
    def trained(folder, looks):
        folder.mkdir()
        keras.utils.set_random_seed(1)
        noise = keras.layers.RandomBrightness(0.1)
        data = slices(X, Y).cache(str(folder / "cache")).shuffle(64).batch(8)
        data, model = data.map(lambda x, y: (noise(x[:, :, None, None])[:, :, 0, 0], y)), network()
        if looks:
            report = tfspeed.explain(data, model, budget=0).to_dict()
            assert all(report["profile"][f"{rate}_seconds"] > 0 for rate in ("input", "model", "both"))
            assert [stage["first_epoch_only"] for stage in report["profile"]["stages"]] == [True] + [
                False
            ] * 3
            assert json.dumps(report, allow_nan=False)
            assert not list(folder.iterdir())
        model.fit(data, epochs=2, verbose=0, shuffle=False)
        return model.get_weights(), random.random()

    np.testing.assert_equal(trained(tmp_path / "a", True), trained(tmp_path / "b", False))


@pytest.mark.parametrize(
    ("loading", "training", "verdict"), [(3, 1, "input"), (1, 3, "model"), (4, 3, "balanced")]
)
def test_the_verdict_names_the_side_with_the_planted_cost(
    use_policy, monkeypatch, loading, training, verdict
):
    ticks, pace = [0.0], [loading]

    def clock():
        ticks[0] += pace[0] * 1e-3
        return ticks[0]

    def slow_fit(*arguments, fit=keras.Model.fit, **options):
        pace[0] = training
        fit(*arguments, **options)
        pace[0] = loading

    use_policy(clock=clock)
    monkeypatch.setattr(keras.Model, "fit", slow_fit)
    report = tfspeed.explain((X, Y), network(), batch_size=8).to_dict()
    assert report["bottleneck"] == verdict
    assert report["profile"]["input_seconds"] == pytest.approx(loading * 1e-3)
    assert report["profile"]["model_seconds"] == pytest.approx(training * 1e-3)


def test_arrays_are_timed_in_their_batches_and_examined():
    report = tfspeed.explain((X.astype("float64"), Y), network(), batch_size=16)
    assert report.to_dict()["profile"]["examples"] == 16
    assert [(finding.code, finding.file) for finding in report.findings] == [("float64-data", __file__)]


def test_python_is_run_only_with_permission():
    calls = []

    def rows():
        calls.append(1)
        yield from X

    data = Dataset.from_generator(rows, output_signature=tf.TensorSpec([4])).batch(8)
    assert "Made-up numbers" in str(tfspeed.explain(data, budget=0))
    assert not calls
    report = tfspeed.explain(data, step_time=1, allow="pure-python", budget=0)
    assert calls
    assert "simulated accelerator" in str(report)
    assert report.to_dict()["profile"]["simulated"]


def test_empty_data_gets_a_sentence():
    assert "could not be timed: the input gave no batch" in str(tfspeed.explain(Dataset.range(0), budget=0))


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("train.tfrecord",), {}, "takes a tf.data.Dataset"),
        ((X, keras.Sequential()), {}, "compiled"),
        ((Dataset.range(3),), {"batch_size": 2}, "for arrays"),
        ((X,), {"step_time": 0}, "above zero"),
    ],
)
def test_bad_arguments_are_named(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tfspeed.explain(*arguments, **options)


def test_a_stage_is_charged_for_all_the_elements_that_go_into_one_batch(use_policy):
    costs = iter([(1.0, 1.0), (0.0, 0.0)])  # the second is that of doing nothing
    use_policy(clock=lambda: 0.0)
    data = Dataset.range(64).flat_map(lambda i: Dataset.range(2 * i, 2 * i + 2)).map(lambda i: i + 1)
    root = lift(data.filter(lambda i: i % 4 == 0).batch(5).prefetch(1)).root
    measured = stage_costs.measure(
        root, Prober(Budget(6000)), Budget(60_000), lambda _: next(costs, (1.0, 1.0))
    )
    calls = [(label(one.stage), one.seconds) for one in measured]
    assert calls == [("range", 10), ("flat_map", 20), ("map", 20), ("filter", 20), ("batch(5)", 1)]
    assert measured[-1].bytes == pytest.approx(5 * 8, rel=0.1)


def costs_of(data, costs, **options):
    """Return the stages' measurements by label, given the cost of each from the last one backwards."""
    last, *others = ((cost, cost) for cost in costs)
    given = iter([last, (0.0, 0.0), *others])
    measured = stage_costs.measure(
        lift(data).root, Prober(Budget(6000)), Budget(60_000), lambda _: next(given), **options
    )
    return {label(one.stage): one for one in measured}


def test_file_names_are_not_multiplied_because_their_reader_is_slow(use_policy):
    ticks = itertools.count()
    use_policy(clock=lambda: next(ticks), deadline_scale=1e4)  # Each element outlasts a window.
    names = slices(np.array(["a", "b", "c"])).interleave(lambda name: Dataset.from_tensors(name).repeat(50))
    assert costs_of(names, [1, 1])["slices"].seconds <= 1


def test_a_trifle_is_not_charged_with_time_that_no_stage_explains(use_policy):
    use_policy(clock=lambda: 0.0)
    measured = list(costs_of(Dataset.range(9).map(lambda i: i + 1), [1, 49]).values())
    assert sorted(stage_costs.shares(measured, 50).values()) == [0.02, 0.98]
    assert sorted(stage_costs.shares(measured, 1000).values()) == [0.001, 0.049]


@pytest.mark.parametrize(("batches", "seconds"), [(250, 0.056), (10, 1.4)])
def test_a_shuffle_is_charged_with_the_wait_for_its_buffer(use_policy, batches, seconds):
    use_policy(clock=lambda: 0.0)
    data = Dataset.range(1000).map(lambda i: i + 1).shuffle(700).batch(4).take(batches)
    shuffle = costs_of(data, [0, 0, 0.02, 0])["shuffle(700)"]
    assert (shuffle.fill_seconds, shuffle.seconds) == pytest.approx((14, seconds))


def test_a_cheap_stage_is_not_charged_with_the_asking_after_a_stall(monkeypatch, use_policy):
    use_policy(window_scale=1)

    def time_reading(dataset, window, least):
        """Each request from Python takes 0.2 ms, and the rough sample has stalled."""
        return (2e-4 if least > 1 else 0.02), 0.0

    monkeypatch.setattr(stage_costs, "time_reading", time_reading)
    [names] = stage_costs.measure(lift(slices(np.array(["a"]))).root, Prober(Budget(6000)), Budget(6000))
    assert names.seconds < 1e-5


def test_a_stage_that_takes_no_time_gains_nothing():
    stages = (StageCost("map", None, None, 1, 0, 1, 1), StageCost("batch", None, None, 1e-7, 0, 1, 1e-7))
    found = measure.with_stage_gains(measure.with_verdict(Profile(8, 8, stages=stages), 10, 14.9), 2)
    assert [stage.gain for stage in found.stages] == pytest.approx([1.49, 1], rel=1e-3)


def test_ops_are_traced_to_their_lines_through_calls_and_branches():
    @tf.function
    def inverse(x):
        return tf.linalg.inv(x)

    def work(i):
        x = inverse(tf.eye(8) * tf.cast(i + 1, tf.float32))
        return tf.cond(i >= 0, lambda: tf.linalg.det(x), lambda: 0.0)

    shares = tracing.shares_of_ops(lift(Dataset.range(10**6).map(work)).root, Prober(Budget(600)))
    lines = {kind: place.line - work.__code__.co_firstlineno for kind, place in shares}
    assert (lines["MatrixInverse"], lines["MatrixDeterminant"]) == (-2, 2)
    assert sum(shares.values()) == pytest.approx(1)


def test_a_trace_has_steps_and_gives_the_layers():
    raw_to_tool_data = pytest.importorskip("xprof.convert.raw_to_tool_data")
    model, batches = network(), inputs.resident([(tf.constant(X), tf.constant(Y))])
    with state.preserved(model):
        with tracing.recorded(
            lambda: rates.seconds_per_fit_step(model, batches, 0, 3, tracing.step_marker)
        ) as trace:
            viewed, _ = raw_to_tool_data.xspace_to_tool_data([str(trace)], "trace_viewer", {})
        ops, layers = tracing.costs_of_model(
            lambda: rates.seconds_per_fit_step(model, batches, 0), {"out": "Dense"}, least_share=0
        )
    assert {"train 1", "train 2"} <= {event.get("name") for event in json.loads(viewed)["traceEvents"]}
    assert ops
    assert [(layer.name, layer.kind) for layer in layers] == [("out", "Dense")]


@pytest.mark.parametrize(
    ("op", "layer"),
    [
        ("gradient_tape/net/dense_1/MatMul/MatMul_1", "dense_1"),
        ("net_1/dense_1/MatMul", "dense"),
        ("net_1/dense_1_2/MatMul", "dense_1"),
        ("compile_loss/mse/Mean", ""),
    ],
)
def test_an_op_belongs_to_its_innermost_layer(op, layer):
    assert model_graph.layer_of(op, ("net", "dense", "dense_1")) == layer


@pytest.mark.parametrize(
    ("times", "bottleneck", "words"),
    [
        ((50, 10, 52), "input", "up to 5.2x as fast"),
        ((2, 10, 10.1), "model", "nothing to gain here"),
        ((5, 10, 11.5), "model", "at most 1.15x"),
        ((5, 10, 14), "balanced", "input could gain up to 1.40x, and fixing the model up to 2.80x"),
        ((10, 10, 9.9), "model", "nothing to gain here"),
    ],
)
def test_the_verdict_follows_from_the_three_rates(times, bottleneck, words):
    found = measure.with_verdict(Profile(8, times[0]), *times[1:])
    assert found.bottleneck == bottleneck
    assert words in found.verdict()


@pytest.mark.parametrize(("shared_cores", "gains"), [(2, [5, 1]), (float("inf"), [6, 1])])
def test_a_stages_gain_counts_the_input_that_remains(shared_cores, gains):
    stages = [StageCost("map", None, None, cpu, cpu, 1, cpu / 16) for cpu in (15.5, 0.5)]
    stages.append(StageCost("decode", None, None, 99, 99, 1, 0, first_epoch_only=True))
    found = measure.with_stage_gains(
        measure.with_verdict(Profile(8, 64, stages=tuple(stages)), 10, 60), shared_cores
    )
    assert [stage.gain for stage in found.stages] == [*gains, None]


def test_a_simulated_accelerator_says_how_many_cores_it_needs():
    stages = (StageCost("map", None, None, 1, 1, 1, 1),)
    found = measure.with_verdict(Profile(8, 0.04, 0.075, simulated=True, stages=stages), 0.01, 0.04)
    assert "simulated accelerator that takes 10 ms a step busy for only 25%" in found.verdict()
    assert "about 8 cores" in found.verdict()
    assert "no number of cores" in replace(found, serial_stage="map at a.py:3").verdict()


def test_every_sample_starts_from_the_first_weights(monkeypatch):
    model, seen = network(), []

    def train(model, *_):
        seen.append(float(model.weights[-1][0]))
        model.weights[-1].assign_add([1.0])

    monkeypatch.setattr(rates, "seconds_per_fit_step", train)
    with measure.with_model(measure.ProfiledJob(None), model) as job:
        job.step(None, 0, 1), job.step(None, 0, 1)
    assert seen == [0, 0]


def test_stalled_samples_and_the_first_round_do_not_count():
    assert (
        rates.lower_quartile([1, 170, 7, 600])
        == rates.lower_quartile([1, 9, 7, 600, 6, 170])
        == rates.lower_quartile([7])
        == 7
    )

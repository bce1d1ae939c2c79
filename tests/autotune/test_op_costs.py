"""The clock of ops, and what a search makes of its costs. No test depends on how long an op takes."""

import pytest
import tensorflow as tf
from support.pipelines import Dataset, compiled

from tfspeed.autotune import stakes
from tfspeed.autotune.op_costs import OpClock, costs_of_ops
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import ops_in
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.decisions import declined
from tfspeed.internals.data import datasets, outlines


def encoded(number):
    file = tf.io.encode_png(tf.fill([4, 4, 1], tf.cast(number, tf.uint8)))
    return tf.one_hot(tf.strings.length(file), 400)


def sometimes_encoded(number):
    return tf.cond(number % 4 == 0, lambda: encoded(number), lambda: tf.zeros([400]))


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_each_call_of_an_op_is_timed_also_in_a_branch_of_an_inner_dataset(is_deterministic, monkeypatch):
    monkeypatch.setattr(outlines, "must_repeat_exactly", lambda: is_deterministic)
    root, clock = (
        lift(Dataset.range(2).flat_map(lambda _: Dataset.range(8).map(sometimes_encoded))).root,
        OpClock(),
    )
    assert len(list(datasets.flat_iterator(Prober(Budget(600)).for_profiling(root, clock.timed)))) == 16
    laps = clock.laps()
    assert [len(laps[op.done]) for op in ops_in(root) if op.type == "EncodePng"] == [4]


def test_the_report_names_the_op_that_no_rewrite_touches_with_its_line_and_reason():
    version = compiled("batch-map", Dataset.range(8).map(encoded).batch(4))
    written = version.lifted.root
    costs = {
        op: 9.0 if op.type == "EncodePng" else 0.5 for op in costs_of_ops(written, Prober(Budget(600)), 0)
    }
    assert stakes.share_at_stake(costs, written, written, version.root, 4) == pytest.approx(0.1, abs=0.05)
    refusals = [declined("batch-map", refusal) for refusal in version.refusals["batch-map"]]
    [named] = stakes.untouched(costs, version.root, refusals, may_cache=True)
    assert named.line == encoded.__code__.co_firstlineno + 1
    assert named.reason.startswith("EncodePng took 90% of the pipeline's time, and still runs as written: ")
    assert refusals[0].reason.endswith(named.reason.partition(": ")[2])

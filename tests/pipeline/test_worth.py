"""How far a search goes, on a fake clock: a version is the moves made, and each trial takes a second."""

import math

import pytest
import tensorflow as tf
from support.pipelines import Dataset

from tfspeed.experiment.budget import Budget
from tfspeed.pipeline import worth
from tfspeed.pipeline.lengths import estimated_length
from tfspeed.pipeline.lift import lift
from tfspeed.pipeline.passes.order import MOVES
from tfspeed.pipeline.probe import Prober
from tfspeed.pipeline.reader import Reader


class Gains:
    def __init__(self, gains):
        self.gains, self.now = gains, 0.0

    def apply(self, move, version):
        return (*version, move) if move in self.gains else None

    def check(self, candidate):
        self.now += 1

    def samplers(self, *versions):
        return [lambda v=v: 1 / math.prod(map(self.gains.get, v)) for v in versions]


def tried(seconds, **gains):
    subject = Gains({name.replace("_", "-"): gain for name, gain in gains.items()})
    course = worth.Course(subject, Budget(20, lambda: subject.now), seconds)
    return [" ".join(trial.candidate) for trial in course.trials((), MOVES) if trial.candidate]


def test_a_short_job_gets_one_trial_of_all_that_takes_work_away():
    assert tried(8, cache=0.5, batch_map=8, fuse=2) == ["cache batch-map"]


def test_it_goes_on_while_enough_of_the_input_is_left():
    assert tried(90, cache=2, batch_map=2, fuse=4, prefetch=2) == ["cache batch-map", "cache batch-map fuse"]


def test_a_short_job_risks_nothing_on_small_gains():
    assert tried(15, parallel_map=1, prefetch=1) == []
    assert tried(22, parallel_map=1, prefetch=1) == ["parallel-map"]


def test_a_rewrite_that_spoils_the_shared_trial_does_not_take_the_others_with_it():
    assert tried(90, cache=3, batch_map=0.1)[:2] == ["cache batch-map", "cache"]


@pytest.mark.parametrize("seconds", [500, math.inf])
def test_a_long_job_has_each_rewrite_measured(seconds):
    assert tried(seconds, cache=2, batch_map=0.1, fuse=2) == ["cache", "cache batch-map", "cache fuse"]


def test_what_is_made_and_then_skipped_counts():
    end = lift(Dataset.range(100).map(tf.negative).skip(80)).root
    assert worth.input_seconds(end, 1.0, 20, Reader(direct=True, passes=3), True) == 300


@pytest.mark.parametrize(
    "read",
    [
        lambda name: tf.data.experimental.make_csv_dataset(name, 1, num_epochs=1, shuffle=False),
        lambda name: tf.data.experimental.CsvDataset(name, [0.0, ""], header=True),
    ],
)
def test_the_length_of_a_csv_file_is_estimated(read, tmp_path):
    (file := tmp_path / "rows.csv").write_text("size,kind\n" + "1.25,round\n" * 3000)
    assert estimated_length(lift(read(str(file))).root, Prober(Budget(600))) == pytest.approx(3000, rel=0.3)

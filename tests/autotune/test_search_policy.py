"""How far a search goes, on a fake clock: a version is the moves made, and each trial takes a second."""

import collections
import math

import pytest
import tensorflow as tf
from support.pipelines import Dataset

from tfspeed.autotune import search_policy
from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.pass_decisions import decisions_of
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.search_policy import MOVES
from tfspeed.compiler.compile import AppliedPass, CompiledPipeline, compile
from tfspeed.compiler.frontend.lift import lift
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.engine import Trial
from tfspeed.refusal import Refusal


class Gains:
    def __init__(self, gains):
        self.gains, self.now, self.checked = gains, 0.0, []
        self.trial_seconds, self.differs, self.is_busy = 1, False, True
        self.is_slow, self.shares, self.refusals = False, {}, collections.defaultdict(tuple)

    def share_at_stake(self, base, candidate):
        return self.shares.get(candidate[-1])

    passes_of = set

    def starts_slowly(self, version):
        return False

    def keeps_all_cores_busy(self, version):
        return self.is_busy

    def apply(self, move, version):
        return (*version, move) if move in self.gains and move not in version else None

    def check(self, candidate):
        self.checked.append(candidate)
        if self.differs:
            raise Refusal("differs", "other values")

    def samplers(self, *versions):
        self.now += self.trial_seconds
        return [lambda v=v: 1 / math.prod(map(self.gains.get, v)) for v in versions]


def trials_of(subject, seconds):
    return list(
        search_policy.SearchPolicy(subject, Budget(20, lambda: subject.now), seconds).trials((), MOVES)
    )


def tried(seconds, **gains):
    subject = Gains({name.replace("_", "-"): gain for name, gain in gains.items()})
    return [" ".join(trial.candidate) for trial in trials_of(subject, seconds) if trial.candidate]


@pytest.mark.parametrize(
    ("gain", "differs", "code", "checks"),
    [(2, False, "faster", 1), (2, True, "differs", 1), (0.5, False, "not-faster", 0)],
)
def test_the_shared_trial_is_checked_exactly_when_it_would_be_kept(gain, differs, code, checks):
    subject = Gains({"cache": gain})
    subject.differs = differs
    assert [trial.code for trial in trials_of(subject, 8)] == [code]
    assert subject.checked == [("cache",)] * checks


@pytest.mark.parametrize(("trial_seconds", "moves"), [(1, ["cache", "fuse"]), (7, ["cache"])])
def test_no_trial_follows_a_shared_one_that_was_too_slow_to_be_repeated(trial_seconds, moves):
    subject = Gains({"cache": 1.2, "fuse": 2})
    subject.trial_seconds = trial_seconds
    assert [trial.move for trial in trials_of(subject, 36)] == moves


def test_a_rejected_trial_names_all_that_it_tried():
    steps = tuple(AppliedPass(name, None) for name in ("cache", "batch-map", "gather-rows"))
    [decision] = decisions_of([Trial("gather-rows", CompiledPipeline(None, None, steps), "not-faster")], {})
    assert decision.reason == "it measured no faster; it was tried with cache, batch-map"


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


def test_a_slow_pipeline_has_its_costliest_ops_tried_first_and_its_trifles_never():
    subject = Gains({"cache": 1.1, "crop-jpeg": 1.01, "batch-map": 1.2, "fuse": 3, "prefetch": 1})
    subject.is_slow, subject.shares = True, {"cache": 0.1, "crop-jpeg": 0.02, "batch-map": 0.1, "fuse": 0.8}
    tried = [trial.candidate for trial in trials_of(subject, math.inf)]
    assert tried == [("cache", "fuse"), ("cache", "fuse", "batch-map")]
    assert {name for name, refusals in subject.refusals.items() if refusals} == {"crop-jpeg", "prefetch"}


def test_a_cache_that_has_lost_together_with_another_pass_is_tried_alone():
    subject = Gains({"cache": 1.1, "fuse": 0.5})
    subject.is_slow, subject.shares = True, {"cache": 0.1, "fuse": 0.8}
    assert [trial.candidate for trial in trials_of(subject, math.inf) if trial.kept] == [("cache",)]


def test_a_small_share_of_the_work_is_tried_where_many_cores_wait_for_it(monkeypatch):
    monkeypatch.setattr(search_policy, "usable_cores", lambda: 64)
    subject = Gains({"fuse": 2, "prefetch": 1})
    subject.is_slow, subject.is_busy, subject.shares = True, False, {"fuse": 0.02}
    assert [trial.move for trial in trials_of(subject, math.inf)] == ["fuse", "prefetch"]


def test_only_a_winner_is_checked():
    subject = Gains({"cache": 2, "batch-map": 0.1})
    trials_of(subject, math.inf)
    assert subject.checked == [("cache",)]


@pytest.mark.parametrize(
    ("cores", "side", "is_sure"), [(2, 100, True), (32, 100, False), (32, 8, True), (2, 300, False)]
)
def test_heavy_work_is_batched_only_after_a_trial_if_it_is_large_or_leaves_many_cores(
    cores, side, is_sure, monkeypatch
):
    def noisy(number):
        image = tf.random.uniform([side, side], seed=1) + tf.cast(number, tf.float32)
        for _ in range(3):
            image = tf.abs(tf.transpose(image))
        return image

    monkeypatch.setattr(search_policy, "usable_cores", lambda: cores)
    written = CompiledPipeline.as_written(lift(Dataset.range(8).map(noisy, tf.data.AUTOTUNE).batch(4)))
    batched = compile(written, ["batch-map"])
    assert batched.steps
    assert search_policy.is_sure_gain("batch-map", written, batched) == is_sure


def test_what_is_made_and_then_skipped_counts():
    end = lift(Dataset.range(100).map(tf.negative).skip(80)).root
    assert search_policy.input_seconds(end, 1.0, 60) == 300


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

"""On a fake clock: versions are their own cost in seconds."""

import itertools
import random
import threading

import pytest

from tfspeed.experiment import remembered
from tfspeed.experiment.budget import Budget, run_within
from tfspeed.experiment.engine import Move, compare, improve
from tfspeed.refusal import Refusal


class Machine:
    def __init__(self, noise=0.0, drift=1.0, seed=0):
        self.now, self.order = 0.0, []
        self.noise, self.drift, self.random = noise, drift, random.Random(seed)

    def budget(self, seconds=1e9):
        return Budget(seconds, lambda: self.now)

    def sampler(self, cost):
        def sample():
            self.order.append(cost)
            seconds = cost * self.drift ** len(self.order) * self.random.lognormvariate(0, self.noise)
            self.now += seconds
            return seconds

        return sample

    def compare(self, old, new, seconds=1e9):
        return compare(self.sampler(old), self.sampler(new), self.budget(seconds))


def share_kept(new, **conditions):
    return (
        sum(Machine(seed=seed, **conditions).compare(1, new).verdict == "faster" for seed in range(500)) / 500
    )


def test_versions_take_turns_and_a_large_gain_is_settled_at_once():
    machine = Machine()
    assert machine.compare(10, 1).verdict == "faster"
    assert machine.order == [10, 1, 1, 10]


@pytest.mark.parametrize("conditions", [{"noise": 0.02}, {"noise": 0.2}, {"noise": 0.05, "drift": 0.9}])
def test_an_equal_candidate_is_seldom_kept(conditions):
    assert share_kept(1, **conditions) < 0.05


def test_a_real_gain_is_usually_found_through_noise():
    assert share_kept(1 / 1.3, noise=0.1) > 0.95


def test_one_pair_decides_nothing_and_no_pair_starts_that_would_not_fit():
    machine = Machine()
    assert machine.compare(10, 1, seconds=20).verdict == "inconclusive"
    assert machine.now == 11


class Sums:
    """A version is the moves made so far, and costs what the table says."""

    def __init__(self, costs):
        self.costs, self.machine = costs, Machine()

    def apply(self, move, version):
        return version + move if version + move in self.costs else None

    def check(self, candidate):
        if isinstance(error := self.costs[candidate], Exception):
            raise error

    def samplers(self, *versions):
        return tuple(self.machine.sampler(self.costs[version]) for version in versions)

    def trials(self, *moves, seconds=1e9):
        return [(t.candidate, t.code) for t in improve(self, "", moves, self.machine.budget(seconds))]


def test_each_move_builds_on_the_best_so_far():
    subject = Sums({"": 8, "a": 4, "ab": 5, "ac": 1})
    assert subject.trials(*map(Move, "abxc")) == [("a", "faster"), ("ab", "not-faster"), ("ac", "faster")]


def test_a_stepping_stone_is_kept_if_the_next_move_makes_it_pay():
    subject, stones = Sums({"": 4, "a": 5, "ab": 1, "b": 3}), [Move(n, stepping_stone=True) for n in "ab"]
    assert subject.trials(*stones) == [("a", "not-faster"), ("ab", "faster")]


def test_a_slower_stone_does_not_ride_in_on_a_move_that_helps_any_version():
    subject = Sums({"": 4, "a": 5, "ab": 2.5, "b": 2})
    assert subject.trials(Move("a", stepping_stone=True), Move("b")) == [("a", "not-faster"), ("b", "faster")]


@pytest.mark.parametrize(("stone", "on_it", "again"), [(11, 12, False), (11, 10.5, True), (20, 20, True)])
def test_a_move_is_tried_without_a_stone_unless_it_added_nothing_to_a_fast_one(stone, on_it, again):
    subject = Sums({"": 10, "a": stone, "ab": on_it, "b": 10})
    tried = [version for version, _ in subject.trials(*(Move(n, stepping_stone=True) for n in "ab"))]
    assert tried == ["a", "ab", *"b" * again]


def test_a_move_that_does_the_same_for_any_version_is_tried_once():
    moves = Move("a", stepping_stone=True), Move("b", once=True)
    assert Sums({"": 4, "a": 5, "ab": 5, "b": 5}).trials(*moves) == [("a", "not-faster"), ("b", "not-faster")]
    assert Sums({"": 4, "a": 5, "ab": 1}).trials(*moves) == [("a", "not-faster"), ("ab", "faster")]


def test_a_preparatory_move_is_measured_with_the_next_move_or_else_last():
    moves = (Move("a", preparatory=True), Move("b"))
    assert Sums({"": 8, "a": 7, "ab": 1}).trials(*moves) == [("ab", "faster")]
    assert Sums({"": 8, "a": 2}).trials(*moves) == [("a", "faster")]


def test_a_small_gain_on_slow_samples_leaves_time_for_later_moves():
    subject = Sums({"": 1, "a": 0.96, "b": 0.1})
    assert subject.trials(*map(Move, "ab"), seconds=12) == [("a", "inconclusive"), ("b", "faster")]


def test_a_wrong_or_broken_candidate_is_never_timed_or_built_on(monkeypatch):
    monkeypatch.delenv("TFSPEED_RAISE")
    subject = Sums({"": 4, "a": Refusal("differs", "why"), "b": KeyError(), "ac": 1, "bc": 1})
    moves = [Move(name, stepping_stone=True) for name in "abc"]
    assert subject.trials(*moves) == [("a", "differs"), ("b", "failed")]
    assert not subject.machine.order


def test_the_search_ends_with_the_budget():
    subject = Sums({"": 8, "a": 1, "ab": 0.1})
    assert subject.trials(*map(Move, "ab"), seconds=18.5) == [("a", "faster"), ("ab", "out-of-time")]


def test_work_that_is_stuck_is_left_behind():
    release, ticks = threading.Event(), itertools.count()
    budget = Budget(2, lambda: next(ticks) / 3)
    run_within(budget, release.wait, lambda: None)
    assert budget.left <= 0
    release.set()


def test_a_damaged_or_unwritable_store_only_means_another_search(tmp_path, monkeypatch):
    remembered.remember("pipeline", [1])
    assert (remembered.recall("pipeline", list[int]), remembered.recall("another", list[int])) == ([1], None)
    assert remembered.recall("pipeline", list[str]) is None
    [file] = tmp_path.rglob("*.json")
    for damage in (b"{", b"\xff", b"[]", b'{"version": 99, "decided": 1}'):
        file.write_bytes(damage)
        assert remembered.recall("pipeline", list[int]) is None
    monkeypatch.setenv("TFSPEED_CACHE_DIR", str(file))
    remembered.remember("pipeline", [1])
    assert remembered.recall("pipeline", list[int]) is None

"""On a fake clock: a pass is the wait for each of its elements."""

import itertools
import math

import pytest

from tfspeed.autotune.timing import readings
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal


def stretches(waits, making=0.0, patience=4, busy_cores=1, quota=math.inf):
    now = [0.0]

    def elements():
        for wait in waits:
            now[0] += wait
            yield wait

    def start_pass():
        now[0] += making
        return elements()

    budget, cpu_clock = Budget(1e9, lambda: now[0]), lambda: now[0] * busy_cores
    return readings(start_pass, 0.08, budget, patience, quota=quota, cpu_clock=cpu_clock)


def timed(waits, length=None, **conditions):
    return next(stretches(waits, **conditions)).with_start(length)


def test_the_wait_for_the_first_element_counts_once_a_pass():
    waits = itertools.chain([0.101], itertools.repeat(0.001))
    assert timed(waits, length=100, making=0.1) == pytest.approx(0.003)


@pytest.mark.parametrize("at_once", [1, 2, 16])
def test_elements_that_are_made_side_by_side_share_their_time(at_once):
    assert timed(itertools.cycle([0.3] + [0] * (at_once - 1))) == pytest.approx(0.3 / at_once)


def test_a_burst_of_elements_that_were_begun_together_is_not_taken_for_their_pace():
    assert timed(itertools.cycle([0.86] + [0.02] * 7), busy_cores=2) == pytest.approx(1 / 8)


def test_a_sprint_under_a_quota_is_charged_with_the_time_that_it_uses_up():
    assert timed(itertools.repeat(0.001), busy_cores=16, quota=2) == pytest.approx(0.008)


def test_later_stretches_share_the_start_and_end_with_the_epoch():
    read = stretches([1.05, 0.05, 0.05, 0.1, 0.01])
    assert [reading.with_start(10) for reading in read] == pytest.approx([0.15, 0.2])


def test_a_slow_start_is_not_taken_for_slow_elements():
    assert timed(itertools.chain([1.5], itertools.repeat(0.001))) == pytest.approx(0.001)


def test_a_slow_first_element_is_enough():
    waits = iter([5, 7])
    assert timed(waits) == 5
    assert list(waits) == [7]


def test_a_pass_that_ends_within_the_window_counts_whole():
    assert timed([0.09, 0, 0], making=0.03) == pytest.approx(0.04)


def test_an_empty_pass_is_refused():
    with pytest.raises(Refusal, match="no elements"):
        timed([])

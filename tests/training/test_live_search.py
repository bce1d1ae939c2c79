"""The taking of turns on real steps, with a made-up framework and a made-up clock."""

import collections
from dataclasses import dataclass, field

import pytest

from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.settings import Settings
from tfspeed.training.search import live_search, moves, payback
from tfspeed.training.search.live_search import LiveSearch
from tfspeed.training.search.payback import ModelForm


@dataclass
class Machine:
    """A step takes 40 ms as written, and a first step with its trace takes 0.2 s."""

    with_xla: float = 0.02
    as_written: float = 0.04
    wait: object = lambda now: 0.0
    refusal: Refusal | None = None
    now: float = 0.0
    waited: float = 0.0
    built: list = field(default_factory=list)
    groups: list = field(default_factory=list)
    saved: float = 0.0
    facts: dict = field(default_factory=dict)


@dataclass
class Taker:
    machine: Machine
    settings: StepSettings
    has_ended = False

    def begin_epoch(self):
        pass

    def advance(self, iterator, index, room):
        machine, count = self.machine, min(room, self.settings.steps_per_execution)
        for step in range(count):
            assert next(iterator) == index + step
            machine.waited += (wait := machine.wait(machine.now))
            machine.now += wait + (machine.with_xla if self.settings.xla else machine.as_written)
        machine.groups.append((bool(self.settings.xla), count))
        return count, {}


@dataclass
class Backend:
    machine: Machine
    steps: int

    def as_written(self):
        return Taker(self.machine, StepSettings())

    def build(self, settings):
        self.machine.built.append(self.machine.now)
        self.machine.now += 1.0 if settings.xla else 0.12
        if self.machine.refusal:
            raise self.machine.refusal
        return Taker(self.machine, settings)

    def facts(self, step_seconds):
        return moves.FitFacts(step_seconds, **self.machine.facts)

    def setup_seconds(self, move, steps, measured):
        return measured or 0.2 * payback.SETUP_IN_TRACES[move]

    def steps_to_warm_up(self):
        return 2

    def steps_to_come(self, index):
        return self.steps - index

    def compilations(self):
        return 0

    def seconds_saved_directly(self):
        return 0.001

    def finished(self, logs):
        return logs

    def key(self):
        return "a model"


@pytest.fixture
def fit(use_policy, monkeypatch):
    """Takes one model's steps. Returns the code of each decision, and the steps with and without XLA."""

    def take_steps(machine, steps, form=None):
        use_policy(clock=lambda: machine.now)
        monkeypatch.setattr(live_search, "seconds_waited", lambda: machine.waited)
        search = LiveSearch(Backend(machine, steps), form or ModelForm(), Settings())
        batches, index = iter(range(steps)), 0
        machine.groups.clear()
        while index < steps:
            index += search.advance(batches, index, steps - index)[0]
        outcome = search.end()
        taken, machine.saved = collections.Counter(), sum(outcome.saved.values())
        for xla, count in machine.groups:
            taken[xla] += count
        assert taken.total() == steps
        return {made.rewrite: made.code for made in outcome.decisions}, taken

    return take_steps


@pytest.mark.parametrize(("seconds", "code"), [(0.02, "faster"), (0.04, "not-faster"), (0.1, "not-faster")])
def test_a_setting_stays_only_if_the_pace_improves_and_the_next_run_knows(fit, seconds, code):
    codes, taken = fit(Machine(seconds), 3000)
    assert codes["xla"] == code
    assert 0 < taken[code != "faster"] < (200 if code == "faster" else 30)
    codes, taken = fit(Machine(seconds), 3000)
    assert codes["xla"] == code
    assert taken[True] == (3000 - 16 if code == "faster" else 0)


def test_an_input_that_gets_faster_during_the_turns_wins_nothing_for_the_candidate(fit):
    for moment in range(68, 84):
        machine = Machine(0.04, wait=lambda now, moment=moment: 0.015 * (now < 2.4 + moment / 10))
        form = ModelForm(search=live_search.Search(StepSettings(), live_search.Budget(60)))
        assert fit(machine, 2000, form)[0]["xla"] in ("not-faster", "inconclusive")


def test_turns_wait_until_the_steps_no_longer_wait_for_their_input(fit):
    codes, _ = fit(machine := Machine(wait=lambda now: 0.1 * (now < 20)), 3000)
    assert codes["xla"] == "faster"
    assert 20 < machine.built[0] < 22


def test_no_turn_is_timed_while_the_input_is_searched(fit, monkeypatch):
    machine = Machine()
    # The search slows the steps down, and would make any candidate look slow.
    machine.wait = lambda now: 0.5 * live_search.is_searching()
    monkeypatch.setattr(live_search, "is_searching", lambda: 7.7 < machine.now < 15)
    assert fit(machine, 3000)[0]["xla"] == "faster"
    assert machine.built[0] < 6.7


@pytest.mark.parametrize(("is_arrays", "code"), [(True, "faster"), (False, "long-step")])
def test_steps_on_arrays_are_grouped_if_the_python_that_was_measured_repays_it(fit, is_arrays, code):
    machine = Machine(as_written=0.01, facts={"is_arrays": is_arrays, "python_seconds": 0.0015})
    assert fit(machine, 200)[0]["steps-per-execution"] == code


def test_a_sweep_pays_for_one_trial_and_later_models_use_its_result(fit):
    machine, form = Machine(), ModelForm()
    results = [fit(machine, 400, form) for _ in range(8)]
    assert [codes["xla"] for codes, _ in results] == ["short-job"] * 3 + ["faster"] * 5
    assert results[-1][1][False] == 16
    # This one would not repay its compiling.
    assert fit(machine, 60, form) == ({"steps-per-execution": "long-step", "xla": "short-job"}, {False: 60})


def test_a_sweep_of_models_too_short_to_gain_sets_nothing_up(fit):
    machine, form = Machine(as_written=0.004), ModelForm()
    for _ in range(50):
        fit(machine, 400, form)
    assert form.seconds > 60
    assert not machine.built


def test_a_refusal_is_paid_for_once(fit):
    machine, form = Machine(refusal=Refusal("not-compilable", "no")), ModelForm()
    assert [fit(machine, 3000, form)[0]["xla"] for _ in range(2)] == ["not-compilable"] * 2
    assert len(machine.built) == 1


def test_groups_start_without_a_trial_and_shrink_when_the_input_slows_down(fit):
    machine = Machine(as_written=0.001, wait=lambda now: 0.02 * (now > 1))
    assert fit(machine, 2000)[0]["steps-per-execution"] == "faster"
    sizes = [count for _, count in machine.groups]
    assert sizes[:17] == [1] * 16 + [64]
    assert max(sizes[-20:]) == 7


@pytest.mark.parametrize(("wait", "saved"), [(0.0, 2.4), (0.003, 0.0)])
def test_faster_steps_save_nothing_where_they_wait_for_their_input(fit, wait, saved):
    machine = Machine(as_written=0.001, wait=lambda now: wait)
    assert fit(machine, 2000)[0]["steps-per-execution"] == "faster"
    assert machine.saved == pytest.approx(saved, abs=0.01)

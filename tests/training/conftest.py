import pytest

from tfspeed.experiment.statistics import Comparison
from tfspeed.training.search import in_fit, moves
from tfspeed.training.step import versions


@pytest.fixture
def all_faster(use_policy):
    """Every candidate that passes its check is sampled once, and wins."""

    def compare(baseline, candidate):
        baseline(), candidate()
        return Comparison((3.0,) * 3, (1.0,) * 3)

    use_policy(compare=compare)


@pytest.fixture
def worth_it(monkeypatch):
    """Every setting is worth a trial, however short the job."""
    monkeypatch.setattr(in_fit, "_PRICES", dict.fromkeys(in_fit._PRICES, (0, 1e9)))
    monkeypatch.setattr(moves, "LONGEST_STEP_TO_GROUP", 1e9)
    monkeypatch.setattr(moves, "_GROUP_SECONDS", 1e9)
    monkeypatch.setattr(versions.StepTrials, "compiling", lambda *_: 0.0)

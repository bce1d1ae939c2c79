import pytest
from support.training import ticking

from tfspeed.experiment.statistics import Comparison
from tfspeed.training.step.runner import StepLoop


@pytest.fixture
def all_faster(use_policy):
    """Every candidate that passes its check is sampled once, and wins."""

    def compare(baseline, candidate):
        baseline(), candidate()
        return Comparison((3.0,) * 3, (1.0,) * 3)

    use_policy(compare=compare)


@pytest.fixture
def worth_it(use_policy):
    """Every setting is worth a trial, however short the job, and a step seems to take 10 ms."""
    use_policy(weighs_cost=False, clock=ticking(0.01))


@pytest.fixture
def groups(monkeypatch):
    """The name of the loop and the number of steps, for each group."""
    taken = []
    for name in ("from_iterator", "from_group"):

        def noting(self, *arguments, name=name, loop=getattr(StepLoop, name)):  # noqa: B008
            progress = loop(self, *arguments)
            taken.append((name, progress[0]))
            return progress

        monkeypatch.setattr(StepLoop, name, noting)
    return taken

"""Policies under which a search decides the same on any machine."""

import pytest

from tfspeed.experiment import policy
from tfspeed.experiment.policy import Policy
from tfspeed.experiment.statistics import Comparison


def gain_of(gain):
    """A comparison in which every candidate is this many times as fast."""
    return lambda *samplers: Comparison((1e3 * gain,) * 3, (1e3,) * 3)


KEEPS_ALL = Policy(compare=gain_of(2), weighs_cost=False)


@pytest.fixture
def use_policy(request):
    """Call it with the fields of a policy, which then holds until the test ends."""

    def use(**fields):
        context = policy.using(Policy(**{**vars(policy.current()), **fields}))
        context.__enter__()
        request.addfinalizer(lambda: context.__exit__(None, None, None))

    return use

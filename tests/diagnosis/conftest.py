import pytest


@pytest.fixture(autouse=True)
def brief_and_unhurried(use_policy):
    use_policy(window_scale=0, deadline_scale=1000)

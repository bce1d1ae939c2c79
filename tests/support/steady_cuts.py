import pytest

from tfspeed.autotune import cache_survey


@pytest.fixture(autouse=True)
def steady_cuts(monkeypatch):
    """A cache is cut as if each op took a millisecond, however busy the machine is."""
    measure = cache_survey._seconds

    def seconds(function, cut, *others):
        assert measure(function, cut, *others) >= 0
        return 1e-3 * len(cut)

    monkeypatch.setattr(cache_survey, "_seconds", seconds)

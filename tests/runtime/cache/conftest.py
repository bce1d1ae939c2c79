import pytest

from tfspeed.compiler.passes.caching import cache


@pytest.fixture(autouse=True)
def costs_that_no_timing_changes(monkeypatch):
    """Every hit counts as free, so the cut depends on sizes alone."""
    monkeypatch.setattr(cache, "_seconds_saved", lambda cut, *_: -cut.bytes)
    monkeypatch.setattr(cache, "_disk_saves", lambda cut: 1)

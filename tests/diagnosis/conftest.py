import pytest

from tfspeed.diagnosis.profile import rates, stage_costs


@pytest.fixture(autouse=True)
def brief_samples(monkeypatch):
    monkeypatch.setattr(rates, "WINDOWS", (0.0,))
    monkeypatch.setattr(stage_costs, "WINDOW", 0.01)

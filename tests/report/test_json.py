"""version1/ holds reports that the first release wrote, with only their folder's path changed."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from tfspeed.report import formats
from tfspeed.report.entries import ReportData
from tfspeed.report.outputs import Outputs
from tfspeed.report.parts.pack import Packed, Verified
from tfspeed.report.parts.profile import Profile
from tfspeed.report.parts.timeline import Timeline
from tfspeed.report.parts.training import Training
from tfspeed.report.record import Report

PARTS = (Packed, Verified, Profile, Timeline, Training)


@pytest.fixture(params=["run", "profile", "pack"])
def earlier(request):
    return Path(__file__).parent / "version1" / f"{request.param}.json"


def as_todays_report(stored):
    """A field whose type has changed is refused here, and one that has gone or been renamed is dropped."""

    def decisions(pipeline):
        return [decision for decision in stored["decisions"] if decision["pipeline"] == pipeline]

    pipelines = [{**record, "decisions": decisions(n)} for n, record in enumerate(stored["pipelines"])]
    data = msgspec.convert({**stored, "pipelines": pipelines, "decisions": decisions(None)}, ReportData)
    parts = (msgspec.convert(stored[part.KEY], part) for part in PARTS if part.KEY in stored)
    return Report(**vars(data)).adding(*parts)


def leaves(value, path=""):
    """Each value by its path, in a form that differs for each JSON type."""
    if value and isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, item in items for leaf in leaves(item, f"{path}/{key}")}
    is_number = type(value) in (int, float)
    return {(path, float(value) if is_number else json.dumps(value))}


def test_todays_report_has_every_key_of_version_1_with_its_type_and_value(earlier, tmp_path):
    stored = json.loads(earlier.read_text())
    as_todays_report(stored).save(tmp_path / "today.json")
    assert leaves(stored) - leaves(json.loads((tmp_path / "today.json").read_text())) == set()


def test_a_report_of_version_1_is_an_earlier_output_whatever_its_name(earlier, tmp_path):
    path = shutil.copy(earlier, tmp_path / "results.txt")
    assert formats.JSON.may_replace(path)
    assert Outputs(json=path, quiet=True).deliver(Report(bottleneck="balanced"))
    assert json.loads(path.read_text())["pipelines"] == []

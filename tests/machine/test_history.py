"""The judgement of whole runs, from made-up samples one second apart."""

import json
import pickle

import pytest

from tfspeed.machine.gpus import Gpu, GpuReading
from tfspeed.machine.history import MOST_POINTS, History
from tfspeed.machine.samples import GpuSample, Sample
from tfspeed.report.parts.timeline import Timeline, WatchedCommand
from tfspeed.report.record import Report


@pytest.fixture(autouse=True)
def _all_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def ours(percents):
    return [GpuSample(GpuReading(percent, 10**9, 10**10, 100), ours=True) for percent in percents]


def not_ours(percents):
    return [GpuSample(GpuReading(percent, 0, 10**10, 50), ours=False) for percent in percents]


def history_of(*cards, cores=1.0, io_wait=0.0):
    history = History([Gpu(index, "A100", None, None, None) for index in range(len(cards))], usable_cores=4)
    for second, samples in enumerate(zip(*cards, strict=True), 1):
        history.add(Sample(second, 1, cores, second, 10, 20, io_wait, {0: 50}, dict(enumerate(samples))))
    return history


@pytest.mark.parametrize(
    ("percents", "state", "median"),
    [
        ([0] * 100 + [90, 96] * 10 + [0] * 100, "fed", 93),
        ([8] + [0] * 100 + [95] * 20, "fed", 95),  # weights are made, then a long compilation
        ([30, 35, 99] * 10, "starved", 35),
        ([100, 0, 0] * 20, "starved", 100),  # flat out, whenever a batch has come
        ([20] * 3, "unknown", 20),
        ([None] * 60, "unknown", None),
        ([0] * 60, "held", None),
        ([0] * 5, "unknown", None),
    ],
)
def test_a_gpu_is_judged_by_the_time_in_which_it_worked(percents, state, median):
    [gpu] = history_of(ours(percents)).timeline(Timeline).gpus
    assert (gpu.state, gpu.median_busy_percent) == (state, median)


@pytest.mark.parametrize(
    ("machine", "words"),
    [({"cores": 3.9}, "the CPU is full"), ({"io_wait": 30}, "the disk"), ({}, "time to spare")],
)
def test_starving_is_a_verdict_with_its_likely_cause_and_a_finding(machine, words):
    timeline = history_of(ours([40] * 20), **machine).timeline(Timeline)
    assert timeline.verdict().startswith("GPU 0 is starving: median use 40% when busy")
    assert words in timeline.verdict()
    [finding] = timeline.findings()
    assert (finding.code, finding.kind) == ("idle-gpu", "slow")
    assert "60%" in finding.cost


@pytest.mark.parametrize(
    ("cards", "cures"),
    [
        ([ours([95] * 60)], []),
        ([ours([95] * 60), ours([0] * 60), ours([0] * 60)], ["tfspeed launch"]),
        ([ours([95] * 60), not_ours([0] * 60)], []),
        ([not_ours([0] * 60)], ["tfspeed doctor"]),
        ([not_ours([0] * 5)], []),
        ([not_ours([30] * 60)], []),  # somebody else's starves
    ],
)
def test_idle_gpus_are_found_without_false_alarms(cards, cures):
    findings = list(history_of(*cards).timeline(Timeline).findings())
    assert len(findings) == len(cures)
    assert all(cure in finding.cure for cure, finding in zip(cures, findings, strict=True))


def test_a_gpu_that_the_user_hid_is_not_missed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not list(history_of(not_ours([0] * 60)).timeline(Timeline).findings())


def test_a_gpu_that_tells_nothing_is_not_called_unused():
    timeline = history_of([GpuSample(GpuReading(), ours=False)] * 60).timeline(WatchedCommand)
    assert timeline.gpus[0].state == "unknown"
    assert "too few GPU readings" in timeline.verdict()


def test_beside_another_report_it_takes_one_line_at_most():
    fed, unused = (history_of(card).timeline(Timeline) for card in (ours([95] * 20), not_ours([0] * 20)))
    assert (fed.verdict(), unused.verdict()) == (None, None)
    assert str(Report(parts=(fed,))) == "tfspeed: GPU 0 is kept fed: median use 95% when busy."
    assert str(Report(parts=(unused,))) == ""


def test_a_long_run_takes_no_more_memory_and_keeps_its_totals():
    short, long = history_of(ours([50] * 4 * MOST_POINTS)), history_of(ours([20, 80] * 10_000 + [90]))
    assert len(pickle.dumps(long)) <= len(pickle.dumps(short))
    timeline = long.timeline(WatchedCommand)
    assert (timeline.samples, timeline.peak_memory_bytes, timeline.read_bytes) == (20_001, 20_001, 200_010)
    assert timeline.gpus[0].median_busy_percent == 80
    assert MOST_POINTS / 2 <= len(timeline.columns["seconds"]) <= MOST_POINTS
    assert set(timeline.columns["gpu0_percent"][:-1]) == {50}
    assert {plot.x_label for plot in timeline.plots()} == {"hours"}
    json.dumps(Report(parts=(timeline,)).to_dict(), allow_nan=False)

import io
import sys

import pytest
from support.reports import everything

from tfspeed.report import terminal, units, wording
from tfspeed.report.entries import Finding, PipelineRecord
from tfspeed.report.record import Report


def test_everything_but_plots_is_shown_with_the_verdict_first():
    text = str(everything("x"))
    assert text.startswith("tfspeed: Verdict x.\n")
    marks = ["1,000", "0.67x", "input 8.0x as fast", "map x  (90% of the work: the hot stage)", "Rewritten"]
    marks += ["not-faster: x", "unsafe: x", "x:3  leak", "eager"]
    assert [text.index(mark) for mark in marks] == sorted(text.index(mark) for mark in marks)


@pytest.mark.parametrize(
    ("cause", "cost", "said"),
    [
        ("cache() comes late", "every epoch is alike", "cache() comes late, so every epoch is alike."),
        ("cache() comes late", "so every epoch is alike.", "cache() comes late, so every epoch is alike."),
        ("Steps are eager.", "That costs 3x.", "Steps are eager. That costs 3x."),
        ("steps are eager", "", "steps are eager."),
    ],
)
def test_a_finding_gives_place_cause_cost_and_cure(cause, cost, said):
    finding = Finding("frozen", "wrong", "/project/train.py", 31, cause, cost, "Move it.")
    assert str(Report(findings=(finding,))).endswith(f"train.py:31  frozen: {said}\n             Move it.")


def test_the_overview_names_the_pipeline_that_took_longest():
    small = PipelineRecord("validation", "a", "b", seconds_before=9, seconds_after=1, elements=1)
    large = PipelineRecord("fit", "a", "b", seconds_before=3, seconds_after=1, elements=100)
    assert wording.overview(Report((small, large))) == "the fit pipeline now runs 3.0x as fast"


def test_gains_multiply_and_an_unmeasured_change_shares_the_next_bar():
    steps = wording.gains_waterfall(everything("x").pipelines[0]).steps
    assert steps == (("as written", 0.08), ("cache", 0.02), ("batch_map + fuse", 0.01))


def test_a_users_words_are_neither_markup_nor_escape_codes():
    text = str(everything("[red]:smile:\x1b[2J"))
    assert "\x1b" not in text
    assert text.count("[red]:smile:\\x1b[2J") == str(everything("§")).count("§")


def test_a_log_in_ascii_gets_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.BytesIO(), "ascii"))
    terminal.show(everything("x"))
    assert b"####" in sys.stderr.buffer.getvalue()


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0, "0 s"), (2.5e-5, "25 µs"), (0.99996, "1 s"), (299, "299 s"), (600, "10 min"), (9e5, "250.0 h")],
)
def test_durations(seconds, words):
    assert units.duration(seconds) == words


def test_the_summary_has_gains_faults_and_a_next_step_but_no_refusal(capsys):
    terminal.show(everything("x"), verbose=False)
    text = capsys.readouterr().err
    marks = [
        "Verdict x.",
        "input 8.0x as fast",
        "by cache",
        "x:3  leak",
        "Mend what is wrong first",
        "--verbose",
    ]
    assert [text.index(mark) for mark in marks] == sorted(text.index(mark) for mark in marks)
    assert "not-faster" not in text


def test_a_saving_that_rounds_to_nothing_is_not_mentioned():
    record = PipelineRecord(
        "fit", "a", "b", search_seconds=1.2, seconds_before=2, seconds_after=1, elements=1
    )
    assert wording.headline(record) == "input 2.0x as fast (search 1.2 s)"

"""When the pipeline as written gets a turn, and when the job's own pace rejects the fast form."""

import pytest

from tfspeed.session.inputs.pace import PaceCheck


def after_epochs(as_written=(), fast=(), waited=0.9):
    pace = PaceCheck()
    for seconds in as_written:
        pace.note_epoch(False, seconds, 0)
    for seconds in fast:
        pace.note_epoch(True, seconds, waited * seconds)
    return pace


@pytest.mark.parametrize(
    ("pace", "alone", "epochs_left", "expected"),
    [
        (after_epochs(), 1, 100, False),
        (after_epochs(fast=[1]), 1, 100, True),
        (after_epochs(fast=[1]), 1, 5, False),  # A turn could cost too much of the job.
        (after_epochs(fast=[1]), 0.5, 5, True),  # The job waits longer than the input took as written.
        (after_epochs(fast=[1], waited=0.1), 1, 100, False),
        (after_epochs(fast=[1]), 3, 100, False),
        (after_epochs([2], [1, 1]), 1, 100, False),
        (after_epochs([0.9], [1, 1]), 1, 5, True),
        (after_epochs([1] * 3, [1] * 9), 1, 100, False),
    ],
)
def test_the_pipeline_as_written_gets_a_turn_only_where_the_gain_is_in_doubt(
    pace, alone, epochs_left, expected
):
    assert pace.needs_a_turn(alone, epochs_left) == expected


@pytest.mark.parametrize(
    ("as_written", "fast", "expected"),
    [([1], [2], False), ([1, 1], [1.2, 1.1], True), ([1, 1], [2, 1], False), ([1, 1], [1.02, 1.02], False)],
)
def test_it_takes_two_slower_epochs_to_reject_a_form(as_written, fast, expected):
    assert after_epochs(as_written, fast).has_lost == expected

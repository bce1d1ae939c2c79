"""The report's rows of the pipelines that a script has read."""

import pytest

from tfspeed.report.entries import PipelineRecord
from tfspeed.session.inputs.tally import Tallies, Tally


@pytest.mark.parametrize("first_is_remembered", [False, True])
def test_the_trials_of_a_sweep_owe_their_result_to_an_earlier_run_only_if_none_has_searched(
    first_is_remembered,
):
    tallies = Tallies(lists_stages=False)
    for remembered in (first_is_remembered, True, True):
        record = PipelineRecord(use="fit", before="map", after="batch", remembered=remembered)
        tallies.show(Tally(record, elements=100, fast_elements=100, search_seconds=1))
    [row] = tallies.records()
    assert (row.remembered, row.search_seconds) == (first_is_remembered, 3)

"""A short run of tests/soak.py."""

import pytest

from etlmanage.sources.windows import horizon
from tests.soak import failures, soak


@pytest.mark.servers("postgresql")
def test_slow_writers_cost_a_plain_watermark_rows_and_windows_none(
    server, new_database, monkeypatch
):
    monkeypatch.setattr(horizon, "WAIT", 0.3)  # in scale with the transactions
    for seconds in (6, 20):  # on a busy machine the first may end before each loader has had a turn
        outcomes = soak(server, new_database, seconds=seconds, longest=1, lag=0.1)
        ours = [one for name, one in outcomes.items() if "etlmanage" in name]
        assert [(one.lost, one.repeated) for one in ours] == [(0, 0)] * 2
        if not failures(outcomes):
            break
    assert len(outcomes) == 4
    assert not failures(outcomes), outcomes

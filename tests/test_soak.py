"""A short run of tests/soak.py."""

import pytest

from etlmanage.sources import horizon
from tests.soak import failures, soak


@pytest.mark.servers("postgresql")
def test_slow_writers_cost_a_plain_watermark_rows_and_windows_none(
    server, new_database, monkeypatch
):
    monkeypatch.setattr(horizon, "WAIT", 0.3)  # in scale with the transactions
    outcomes = soak(server, new_database, seconds=6, longest=1, lag=0.1)
    assert len(outcomes) == 4
    assert not failures(outcomes), outcomes

"""Keyed writes and deletions among the rows of many increments: exact, and small."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etlmanage.model.evidence import Evidence
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from tests.support import many_holders, sql

TAKINGS = st.dictionaries(
    st.integers(1, 30) | st.integers(1, 2**62),
    st.builds(RowsTaken, st.integers(1, 2), *[st.integers(0, 3)] * 2, *[st.booleans()] * 2),
)
SIZE = 12_000
"""More than one page of holders."""


def takings(by_id):
    return RowsTakenById(sorted(by_id.items()))


def peak(work):
    """In bytes, of what Python allocates."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def losses(control):
    return sql(control, "SELECT rows_lost, count(*) FROM etl_increment GROUP BY 1 ORDER BY 1")


@given(TAKINGS, st.sets(st.integers(1, 2**62)))
def test_evidence_is_read_as_it_was_stored(taken, yielded_to):
    evidence = Evidence(taken=takings(taken), yielded_to=tuple(sorted(yielded_to)))
    assert Evidence.from_json(json.loads(json.dumps(evidence.as_json()))) == evidence


@given(TAKINGS, TAKINGS)
def test_takings_add_up(first, second):
    both = first | {id: taking.after(first.get(id)) for id, taking in second.items()}
    assert dict(takings(first).plus(takings(second))) == both


def test_the_evidence_of_version_0_2_0_is_read():
    stored = {"taken": {"10": [1, 2, 2, False], "9": [3, 1, 0, True]}, "yielded_to": [11, 12]}
    taken = takings({9: RowsTaken(3, 1, 0, True), 10: RowsTaken(1, 2, 2, False)})
    assert Evidence.from_json(stored) == Evidence(taken=taken, yielded_to=(11, 12))


@pytest.mark.servers("sqlite", "postgresql")
def test_a_window_that_takes_from_many_increments_stays_small(control_url, target_url):
    many_holders.fill(control_url, target_url, SIZE)
    many_holders.load(control_url, target_url, SIZE + 1, [{"id": 0, "v": 1}])
    rows = ({"id": id, "v": 1} for id in range(1, SIZE))
    assert peak(lambda: many_holders.load(control_url, target_url, SIZE + 2, rows)) < 8e6
    assert sql(target_url, "SELECT max(length(counters)) FROM etl_receipt")[0][0] < 300
    assert losses(control_url) == [(0, 2), (1, SIZE)]


@pytest.mark.servers("sqlite", "postgresql")
@pytest.mark.parametrize("missing", [1, SIZE - 1])
def test_delete_missing_among_many_increments_stays_small(control_url, target_url, missing):
    def delete():
        with many_holders.job(control_url, target_url) as job:
            assert job.delete_missing("o", range(missing, SIZE), max_share=1) == missing

    many_holders.fill(control_url, target_url, SIZE)
    assert peak(delete) < 8e6
    assert losses(control_url) == [(0, SIZE - missing + 1), (1, missing)]
    assert sql(target_url, "SELECT min(id), count(*) FROM o") == [(missing, SIZE - missing)]

"""Rows travel in parts that are bounded in bytes, however the sizes of the rows change."""

import pytest

from etlmanage import job_instance
from etlmanage.values.rows import feeds
from tests.support import sql
from tests.support.column_copies import with_settings

SMALL, LARGE, MOST_IN_A_PART = 40, 2**18, 2**24


@pytest.mark.parametrize("large", ["x" * LARGE, {"a": ["x" * LARGE]}, [b"x" * LARGE]], ids=type)
def test_a_scripts_large_rows_after_small_ones_come_in_small_parts(large):
    rows = [{"v": None}] * SMALL + [{"v": large}] * 200
    sizes = [len(batch) for batch in feeds.Feed(rows).batches()]
    assert sum(sizes) == len(rows)
    assert (max(sizes) - SMALL) * LARGE < MOST_IN_A_PART


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_postgresql_sends_large_rows_after_small_ones_in_small_parts(control_url, postgres, driver):
    source = with_settings(postgres.new_database(), driver)
    note = f"repeat('x', CASE WHEN id > {SMALL} THEN {LARGE} ELSE 1 END)"
    sql(source, f"CREATE TABLE s AS SELECT id, {note} AS v FROM generate_series(1, 240) id")
    with job_instance("read") as job:
        for window in job.offset_windows("s", db=source, column="s.id", start=0):
            with window:
                parts = [
                    (batch.columns[0], sum(map(len, batch.columns[1])))
                    for batch in window.read().batches()
                ]
    assert [id for ids, _ in parts for id in ids] == list(range(1, 241))
    assert sum(size for _, size in parts) == SMALL + 200 * LARGE
    assert max(size for _, size in parts) < MOST_IN_A_PART

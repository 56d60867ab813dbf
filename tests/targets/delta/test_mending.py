"""Late rows in a Delta table. tests/writing/test_mending.py has the rules for all targets."""

import shutil
from dataclasses import dataclass
from datetime import date, datetime, timezone
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from etlmanage import ControlDb, LedgerMismatch, ReplayRefused, job_instance
from etlmanage.targets import open_target
from etlmanage.targets.base_write import Assignment
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed
from tests.support import sql
from tests.support.days import Days, commands, follow, problem, problems
from tests.support.lakes import ON_S3_TOO, Lake
from tests.targets.test_conformance import LOADED, mend, receipt, record_of


@dataclass
class LakeDays(Days):
    @property
    def lake(self):
        return Lake(self.target)

    def erase(self, *ids):
        self.lake.table("o").delete(f"id IN ({', '.join(map(str, ids))})")

    def sum(self):
        with job_instance("sums", target=self.target, tables=["sums"]) as job:
            for taken in job.upstream("copy"):
                with taken:
                    found = self.lake.rows("o", f"increment_id = {taken.key}")
                    taken.write("sums", [{"total": sum(row["v"] for row in found)}])
        return self.total()

    def total(self):
        return sum(row["total"] for row in self.lake.rows("sums"))

    def rows(self, column="id"):
        return sorted(row[column] for row in self.lake.rows("o"))


@pytest.fixture
def days(lake, tmp_path):
    """Rows 1 and 2 lie on day 1, row 3 on day 2, and row 4 on day 3. Nothing is loaded yet."""
    made = LakeDays(f"sqlite:///{tmp_path}/source.db", lake.url)
    made.create_source()
    for id, day in ((1, 1), (2, 1), (3, 2), (4, 3)):
        made.add(id, day)
    return made


@ON_S3_TOO
def test_late_rows_are_added_a_purged_row_stays_and_consumers_follow(days):
    days.run(), days.sum()
    days.purge(1)
    days.add(5), days.add(6)
    assert (days.run(), days.run()) == ([1], [])
    assert (days.rows(), days.sum(), problems()) == ([1, 2, 3, 4, 5, 6], 21, [])


def test_the_first_rows_of_a_table_may_be_late(days):
    days.purge(1, 2, 3, 4)
    days.run()
    days.add(5)
    assert (days.run(), days.rows(), problems()) == ([1], [5], [])


def test_a_row_that_moved_from_another_window_is_not_doubled(days):
    days.purge(2)
    days.run()
    days.move(1, day=3)
    assert (days.run(), days.rows(), problems()) == ([3], [1, 3, 4], ["late_rows"])
    follow(problem("late_rows").move, "replay")
    days.run()
    assert (days.rows(), problems()) == ([1, 3, 4], [])


def test_a_key_in_a_row_of_no_increment_is_not_doubled(days):
    days.run()
    days.add(5)
    write_deltalake(days.lake.path("o"), pa.table({"id": [5]}), mode="append", schema_mode="merge")
    days.run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5], ["late_rows"])


def test_rows_that_have_lost_their_keys_are_not_doubled(days):
    days.run()
    days.add(5)
    days.lake.table("o").update({"id": "CAST(NULL AS BIGINT)"}, predicate="id = 1")
    days.run()
    assert days.rows("v") == [1, 2, 3, 4]
    assert "lack the source's primary key" in problem("late_rows").text


def test_a_row_that_was_removed_stays_away_and_a_consumer_keeps_it(days):
    days.run(), days.sum()
    days.add(5)
    days.run()
    days.erase(1)
    with pytest.raises(LedgerMismatch, match="someone has removed 1 row of that input from o"):
        days.sum()
    days.add(6)
    assert (days.run(), days.rows(), days.total()) == ([], [2, 3, 4, 5], 10)
    assert "someone has removed 1 row from o" in problem("late_rows").text


def test_a_replay_that_would_exchange_a_row_is_refused(days):
    days.run()
    days.purge(1), days.add(5)
    ControlDb().replay("copy", all=True)
    with pytest.raises(ReplayRefused, match="o would have lost 1 row"):
        days.run()
    assert days.rows() == [1, 2, 3, 4]


def test_a_key_of_several_columns_and_types_is_found_in_a_partitioned_table(days):
    sql(days.source, "DROP TABLE s")
    sql(days.source, "CREATE TABLE s (id INT, v INT, at DATETIME, who TEXT, PRIMARY KEY (who, at))")
    types = {"ID": pa.int32(), "v": pa.int32(), "At": pa.timestamp("us"), "who": pa.string()}
    schema = pa.schema({**types, "increment_id": pa.int64()})
    DeltaTable.create(days.lake.path("o"), schema, partition_by=["who"])
    days.add(1, who="de"), days.add(2, who="fr", hour=13)
    days.run()
    days.add(3, who="de", hour=13), days.add(4, who="DE")
    assert (days.run(), days.rows("v"), problems()) == ([1], [1, 2, 3, 4], [])


@pytest.mark.parametrize(
    "key",
    [
        str,
        float,
        lambda n: bytes([n]),
        lambda n: UUID(int=n),
        lambda n: Decimal(n) / 4,
        lambda n: date(2024, 1, n),
        lambda n: datetime(2024, 1, 1, microsecond=n, tzinfo=timezone.utc),
        lambda n: [n],
    ],
)
def test_a_key_of_any_type_is_compared_unless_it_is_nested(lake, key):
    target = open_target(lake.url).for_tables((LOADED,), ())
    write = target.write(Assignment(record=record_of(receipt()), ledger=None, tables=(LOADED,)))
    if is_nested := isinstance(key(1), list):
        schema = pa.schema({"n": pa.list_(pa.int64()), "increment_id": pa.int64()})
        DeltaTable.create(lake.path("loaded"), schema)
    write.put(LOADED, Feed([{"n": key(1)}, {"n": key(2)}]), None, set)
    write.commit(receipt())
    if is_nested:
        with pytest.raises(ReplayRefused, match="nested"):
            mend(write, [key(2), key(3)])
    else:
        assert mend(write, [key(2), key(3)]).added == 1
    write.remember_keys([LOADED], ["n"])
    write.clear(required=True)
    write.put(LOADED, Feed([{"n": key(2)}]), None, set)
    assert write.count_forgotten() == ({} if is_nested else {"loaded": 1})
    write.close()


def test_a_window_of_many_batches_gains_only_what_it_lacks(days):
    def fill(condition):
        numbers = "WITH RECURSIVE n(i) AS (SELECT 10 UNION SELECT i + 1 FROM n WHERE i < 149999)"
        rows = f"SELECT i, i, '2024-01-01 12:00:00', 'de' FROM n WHERE {condition}"
        sql(days.source, f"INSERT INTO s {numbers} {rows}")

    fill("i % 1000 <> 7")
    days.run()
    fill("i % 1000 = 7")
    ControlDb().verify("copy")
    days.run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4, *range(10, 150_000)], [])


def test_a_fork_mends_and_refuses_through_its_helper(days, script):
    source = """
        import os, sys
        from deltalake import DeltaTable
        from tests.support.days import Days

        DeltaTable.is_deltatable(".")
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        print(Days(*sys.argv[1:]).run())
    """
    days.run()
    days.add(5), days.move(3, day=3)
    assert script.run(source, days.source, days.target).stdout == "[1, 3]\n"
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5], ["late_rows"])


@pytest.mark.parametrize("purged", [[], [1]])
def test_a_mending_that_a_restore_has_undone_is_done_again(days, purged):
    days.run(), days.sum()
    before = days.lake.table("o").version()
    days.purge(*purged)
    days.add(5), days.add(6)
    days.run(), days.sum()
    days.lake.table("o").restore(before)
    with pytest.raises(LedgerMismatch, match="restored"):
        days.run()
    assert ControlDb().reconcile("copy", days.target).reopened == 1
    days.run()
    assert (days.rows(), days.sum(), problems()) == ([1, 2, 3, 4, 5, 6], 21, [])


def test_a_lost_ledger_is_rebuilt_from_a_mended_table(days, tmp_path, monkeypatch):
    days.run()
    days.purge(1)
    days.add(5), days.add(6)
    days.run()
    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{tmp_path}/new.db")
    assert ControlDb().reconcile("copy", days.target).added == 3
    assert days.run() == []
    days.add(7)
    assert (days.run(), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5, 6, 7], [])


def test_no_replay_is_advised_that_would_double_rows_which_have_lost_their_id(days):
    days.run()
    days.lake.table("o").update({"increment_id": "CAST(NULL AS BIGINT)"}, predicate="id = 1")
    days.add(5)
    days.run()
    assert [words[0] for words in commands(problem("late_rows").move)] == ["accept"]


def test_it_says_whether_a_table_is_there_and_has_rows_of_others(days):
    def look():
        target, table = open_target(days.target), TableName(None, "o")
        return target.has_table(table), target.has_foreign_rows(table)

    days.run()
    assert look() == (True, False)
    days.lake.table("o").update({"increment_id": "999"}, predicate="id = 1")
    assert look() == (True, True)
    shutil.rmtree(days.lake.path("o"))
    assert look() == (False, False)
    write_deltalake(days.lake.path("o"), pa.table({"id": [1]}))
    assert look() == (True, True)

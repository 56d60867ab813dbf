"""Late rows on a server without scratch tables. tests/writing/test_mending.py has the rules."""

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, ReplayRefused
from tests.support import sql
from tests.support.days import problem, problems

pytest_plugins = ["tests.support.days"]
pytestmark = pytest.mark.servers("firebird")


def test_late_rows_are_added_a_purged_row_stays_and_a_moved_row_is_not_doubled(either):
    either.run(), either.sum()
    either.purge(1)
    either.add(5), either.add(6), either.move(3, day=3)
    assert (either.run(), either.run()) == ([1, 3], [])
    assert (either.rows(), either.sum()) == ([1, 2, 3, 4, 5, 6], 21)
    assert problems() == ([] if either.keyed else ["late_rows"])


def test_a_key_in_a_row_of_no_increment_is_not_doubled(days):
    days.run()
    days.add(5)
    sql(days.target, "INSERT INTO o (id) VALUES (5)")
    days.run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5], ["late_rows"])


def test_a_replay_that_would_exchange_a_row_is_refused(days):
    days.run()
    days.purge(1), days.add(5)
    ControlDb().replay("copy", all=True)
    with pytest.raises(ReplayRefused, match="o would have lost 1 row"):
        days.run()
    assert days.rows() == [1, 2, 3, 4]


def with_key(days, kind, first, late):
    """Returns the rows' `v` after one with the key `first` was loaded, and a late one came."""
    sql(days.source, "DROP TABLE s")
    sql(days.source, "CREATE TABLE s (id PRIMARY KEY, v INT, at DATETIME, who TEXT)")
    sql(days.target, "DROP TABLE o")
    columns = f'id {kind}, v INT, "at" TIMESTAMP, who VARCHAR(9), increment_id BIGINT'
    sql(days.target, f"CREATE TABLE o ({columns})")
    for v, id in enumerate((first, late)):
        days.add(id, v=v)
        days.run()
    return sorted(days.rows("v"))


@pytest.mark.parametrize(
    ("kind", "first", "late"),
    [
        ("CHAR(5)", "ab", "a"),
        ("VARCHAR(5) CHARACTER SET UTF8 COLLATE UNICODE_CI", "ab", "AB"),
        ("VARCHAR(5)", 1, 2),
        ("BIGINT", "10", "9"),
        ("NUMERIC(9, 2)", 0.29, 1),
        ("DATE", "2024-01-01", "2024-01-02"),
        ("TIMESTAMP", "2024-01-01 10:00:00", "2024-01-01 10:00:00.5"),
    ],
)
def test_a_key_is_known_in_the_form_that_the_table_gives_it(days, kind, first, late):
    assert (with_key(days, kind, first, late), problems()) == ([0, 1], [])


def test_a_key_that_the_table_changes_is_not_doubled(days):
    trigger = "CREATE TRIGGER shift FOR o BEFORE INSERT AS BEGIN NEW.id = NEW.id + 100; END"
    sql(days.target, trigger)
    days.run(job={"atomic": True})
    days.add(5), days.add(6, day=4)
    days.run(job={"atomic": True})
    assert days.rows() == [101, 102, 103, 104, 106]
    assert "stores id otherwise than the source has it" in problem("late_rows").text


def test_the_table_is_read_as_often_for_many_late_rows_as_for_one(days):
    def reads_in_a_run():
        reads = []

        def note(connection, cursor, statement, *_):
            if statement.startswith("SELECT") and "FROM o " in statement:
                reads.append(statement)

        sa.event.listen(sa.Engine, "before_cursor_execute", note)
        try:
            assert days.run() == [1]
        finally:
            sa.event.remove(sa.Engine, "before_cursor_execute", note)
        return len(reads)

    days.run(), days.run()
    days.add(5)
    for_one = reads_in_a_run()
    numbers = "WITH RECURSIVE n(i) AS (SELECT 6 UNION SELECT i + 1 FROM n WHERE i < 1500)"
    sql(days.source, f"INSERT INTO s {numbers} SELECT i, i, '2024-01-01 12:00:00', 'de' FROM n")
    assert 0 < reads_in_a_run() <= for_one
    assert days.rows() == list(range(1, 1501))

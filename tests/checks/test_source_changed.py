"""A source that changes its filter, its primary key or its columns."""

import os

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, RowsRefused, SourceError
from tests.support import cli, sql
from tests.support.days import S, commands, follow, plain, problem, problems, through_python
from tests.support.history import ok

pytest_plugins = ["tests.support.days"]
once = pytest.mark.servers("sqlite")
DE, BOTH = "who = 'de'", "who IN ('de', 'fr')"


@once
@pytest.mark.parametrize("body", [plain, through_python])
@pytest.mark.parametrize(("before", "after"), [(DE, BOTH), (DE, None), (None, DE), (BOTH, DE)])
def test_another_where_stops_until_it_is_undone_or_accepted(days, body, before, after):
    days.add(9, who="fr")
    days.run(body, where=before)
    loaded = days.rows()
    days.add(5, day=4)
    for _ in range(2):
        with pytest.raises(SourceError, match="another where="):
            days.run(body, where=after)
    assert (days.rows(), problems()) == (loaded, ["source_changed"])
    assert (days.run(body, where=before), problems()) == ([4], [])
    with pytest.raises(SourceError) as stop:
        days.run(body, where=after)
    follow(stop.value, "accept")
    assert (days.run(body, where=after), days.run(body, where=after), problems()) == ([], [], [])
    days.add(6, day=2)
    days.run(body, where=after)
    assert (6 in days.rows()) == (body is plain) == (problems() == [])
    with pytest.raises(SourceError):
        days.run(body, where=before)


@once
def test_where_may_change_until_something_is_loaded_and_after_a_reset(days):
    days.add(9, who="fr")
    days.run(where=BOTH, end="2024-01-01")
    days.run(where=DE)
    ok("reset", "copy", "--yes")
    days.run(where=BOTH)
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 9], [])


@once
def test_the_receipts_know_the_filter(days, new_database):
    days.run(where=DE)
    os.environ["ETLMANAGE_URL"] = new_database()
    ControlDb().reconcile("copy", days.target)
    with pytest.raises(SourceError, match="another where="):
        days.run(where=BOTH)
    days.add(5)
    assert days.run(where=DE) == [1]


def widen_key(days):
    sql(days.source, "ALTER TABLE s RENAME TO old")
    columns = "id INT NOT NULL, v INT, at TIMESTAMP, who VARCHAR(9) NOT NULL"
    if not days.source.startswith("postgresql"):
        columns = columns.replace("TIMESTAMP", "DATETIME")
    sql(days.source, f"CREATE TABLE s ({columns}, CONSTRAINT wide PRIMARY KEY (id, who))")
    sql(days.source, "INSERT INTO s SELECT * FROM old")


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_another_primary_key_stops_a_plain_copy_before_a_row_is_overwritten(days):
    days.with_keys().run()
    widen_key(days)
    days.add(1, day=4, who="fr")
    with pytest.raises(SourceError, match=r"key \(id\) and now has \(id, who\)") as stop:
        days.run()
    assert (days.rows("who"), problems()) == (["de"] * 4, ["source_changed"])
    sql(days.target, "ALTER TABLE o RENAME TO narrow")
    days.create_copy()
    sql(days.target, "INSERT INTO o SELECT * FROM narrow")
    sql(days.target, "CREATE UNIQUE INDEX o_key ON o (id, who)")
    follow(stop.value, "accept")
    days.run(job={"keys": {"o": ("id", "who")}})
    assert (days.rows(), problems()) == ([1, 1, 2, 3, 4], [])


@once
def test_a_script_that_is_no_plain_copy_is_left_to_itself(days):
    days.run(through_python)
    widen_key(days)
    sql(days.source, "ALTER TABLE s DROP COLUMN v")
    sql(days.source, "INSERT INTO s VALUES (1, '2024-01-04 12:00:00', 'fr')")
    days.until = 4
    assert (days.run(through_python), problems()) == ([4], [])


def test_a_new_column_is_reported_until_the_old_rows_have_it(either):
    either.run()
    sql(either.target, "ALTER TABLE o ADD region VARCHAR(9)")
    sql(either.source, "ALTER TABLE s ADD COLUMN region VARCHAR(9) DEFAULT 'north'")
    assert (either.run(), problems()) == ([], ["source_changed"])
    either.add(5, day=4)
    either.run()
    assert either.rows("region") == [None] * 4 + ["north"]
    found = problem("source_changed")
    assert "gained the column region. The rows of o that were loaded before" in found.text
    follow(found.move, "replay")
    either.run()
    assert (either.rows("region"), problems()) == (["north"] * 5, [])


@once
def test_a_table_that_lacks_a_new_column_is_not_altered_and_the_error_says_how(days):
    days.run()
    sql(days.source, "ALTER TABLE s ADD COLUMN region VARCHAR(9)")
    days.add(5, day=4)
    with pytest.raises(RowsRefused, match=r"ALTER TABLE o ADD COLUMN region TEXT$"):
        days.run()
    sql(days.target, "ALTER TABLE o ADD COLUMN region VARCHAR(9)")
    assert (days.run(), days.rows()) == ([4], [1, 2, 3, 4, 5])


def test_a_row_that_is_written_again_has_null_for_a_column_that_is_gone(days):
    days.with_keys().run()
    sql(days.source, "ALTER TABLE s DROP COLUMN who")
    days.move(1, day=4)
    days.run()
    assert days.rows("who") == [None, "de", "de", "de"]
    found = problem("source_changed")
    assert "has lost the column who" in found.text
    assert [words[0] for words in commands(found.move)] == ["accept"]
    follow(found.move, "accept")
    days.move(2, day=5)
    days.run()
    assert (days.rows("who"), problems()) == ([None, None, "de", "de"], [])


@once
def test_two_writes_of_different_columns_fill_one_row(days):
    def in_two_parts(window):
        window.write("o", window.read(sa.select(S.c.id, S.c.v)))
        window.write("o", window.read(sa.select(S.c.id, S.c.who)))

    days.with_keys().run(in_two_parts)
    assert (days.rows("v"), days.rows("who"), problems()) == ([1, 2, 3, 4], ["de"] * 4, [])


@once
def test_the_layout_of_where_may_change_but_not_a_space_in_its_text(days):
    days.run(where="who='de'")
    assert days.run(where="who\n  =  'de'") == []
    with pytest.raises(SourceError, match="source_changed"):
        days.run(where="who = 'de '")


@once
def test_the_order_of_the_values_of_an_in_may_change(days):
    days.run(where=S.c.who.in_(["de", "fr"]))
    assert days.run(where=S.c.who.in_(["fr", "de"])) == []
    with pytest.raises(SourceError, match="source_changed"):
        days.run(where=S.c.who.in_(["fr", "it"]))


@once
def test_a_known_loss_outlasts_another_where(days):
    days.run(where=DE)
    days.purge(1)
    days.run(where=DE)
    with pytest.raises(SourceError):
        days.run(where=BOTH)
    follow(problem("source_changed").move, "accept")
    days.run(where=BOTH)
    assert "--allow-shrink" in cli("reset", "copy", "--yes").output


@once
def test_a_column_that_is_gone_may_be_dropped_or_required_in_the_target(days):
    sql(days.source, "ALTER TABLE s ADD COLUMN note TEXT DEFAULT 'new'")
    days.with_keys()
    sql(days.target, "ALTER TABLE o ADD COLUMN note TEXT NOT NULL DEFAULT 'none'")
    days.run()
    for column in ("note", "who"):
        sql(days.source, f"ALTER TABLE s DROP COLUMN {column}")
    sql(days.target, "ALTER TABLE o DROP COLUMN who")
    sql(days.source, "INSERT INTO s VALUES (5, 5, '2024-01-04 12:00:00')")
    days.until = 4
    days.run()
    assert days.rows("note") == ["new"] * 4 + ["none"]


@once
def test_a_column_that_the_copy_does_not_select_is_nothing_to_it(days):
    def some(window):
        window.write("o", window.read(sa.select(S.c.id, S.c.v)))

    days.run(some)
    sql(days.source, "ALTER TABLE s ADD COLUMN region TEXT")
    days.add(5, day=4)
    assert (days.run(some), problems()) == ([4], [])

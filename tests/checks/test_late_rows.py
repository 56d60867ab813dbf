"""A window that is no plain copy is reported when it grows, and changed only if the script asks."""

import logging
import os
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, SourceError, UsageError
from etlmanage.ledger.schema.tables import increment
from etlmanage.sources.windows import recount
from tests.support import sql
from tests.support.days import S, commands, follow, problem, problems, through_python
from tests.support.history import ok
from tests.support.loads import ledger as increments

pytest_plugins = ["tests.support.days"]
pytestmark = pytest.mark.servers("sqlite")
on_sources = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def by_hand(window):
    rows = [row._asdict() for row in window.source.execute(sa.select(S).where(window.where()))]
    insert = sa.text(f"INSERT INTO o (id, v, increment_id) VALUES (:id, :v, {window.id})")
    if rows:
        window.connection.execute(insert, rows)


def age(*columns, days):
    then = datetime.now(timezone.utc) - timedelta(days=days)
    sql(os.environ["ETLMANAGE_URL"], increment.update().values(dict.fromkeys(columns, then)))


def test_a_change_log_keeps_its_old_versions(days):
    days.run(by_hand)
    days.move(1, day=4, v=10)
    days.run(by_hand)
    days.add(5), days.add(6)
    assert days.run(by_hand) == []
    assert sorted(days.rows("v")) == [1, 2, 3, 4, 10]
    advised = commands(problem("late_rows").move)
    assert [(words[0], words[-1]) for words in advised] == [
        ("accept", "WHY"),
        ("replay", "--allow-shrink"),
    ]


def test_old_amounts_are_not_worked_out_anew(days):
    prices = sa.table("prices", sa.column("price"))
    amounts = sa.select(S.c.id, (S.c.v * prices.c.price).label("v")).join_from(S, prices, sa.true())

    def priced(window):
        window.write("o", window.read(amounts))

    sql(days.source, "CREATE TABLE prices AS SELECT 100 AS price")
    days.run(priced)
    sql(days.source, "UPDATE prices SET price = 150")
    days.add(5)
    assert (days.run(priced), days.rows("v")) == ([], [100, 200, 300, 400])
    assert "1 more row in" in problem("late_rows").text
    assert 'replay_late="35d"' in problem("late_rows").move


def test_a_history_goes_on_being_reported_once_the_copy_has_the_row(days):
    days.with_keys().run(), days.sum(follow_replays=False)
    days.add(5)
    days.run()
    follow(problem("late_rows").move, "replay")
    days.run()
    assert (days.rows(), days.sum(follow_replays=False)) == ([1, 2, 3, 4, 5], 10)
    gap = problem("late_rows")
    assert gap.job == "sums" and "has gained 1 late row" in gap.text
    follow(gap.move, "accept")
    assert (days.run(), days.sum(follow_replays=False), problems()) == ([], 10, [])


# The lowest count.


def test_a_row_that_fills_the_place_of_a_lost_one_is_seen(days):
    days.run(by_hand)
    days.purge(1)
    days.run(by_hand)
    assert problems() == []
    days.add(5)
    days.run(by_hand)
    assert problems() == ["late_rows"]


def test_an_accept_sets_the_count_from_which_it_falls_again(days):
    days.run(by_hand)
    days.add(5)
    days.run(by_hand)
    follow(problem("late_rows").move, "accept")
    days.run(by_hand)
    days.purge(1)
    days.run(by_hand)
    assert problems() == []
    days.add(6)
    days.run(by_hand)
    assert "1 more row in" in problem("late_rows").text


@on_sources
def test_an_accepted_count_that_falls_in_the_very_next_run_hides_no_late_row(days):
    days.run(by_hand)
    days.add(5)
    days.run(by_hand)
    ControlDb().accept("copy", reason="Known.")
    days.purge(1)
    days.run(by_hand)
    assert problems() == []
    days.add(6)
    days.run(by_hand)
    assert problems() == ["late_rows"]


def test_the_gap_in_a_history_outlasts_the_purge_of_an_old_row(days):
    days.with_keys().run(), days.sum(follow_replays=False)
    days.add(5)
    days.run()
    days.purge(1)
    follow(problem("late_rows").move, "replay")
    days.run()
    assert (days.rows(), problems("copy"), problems("sums")) == ([1, 2, 3, 4, 5], [], ["late_rows"])


def test_a_tenant_that_is_emptied_and_filled_again_has_not_grown(days):
    days.add(9, who="fr")
    days.run(by_hand, where="who = 'de'")
    sql(days.source, "UPDATE s SET who = 'away' WHERE who = 'de'")
    days.run(by_hand, where="who = 'de'")
    sql(days.source, "UPDATE s SET who = 'de' WHERE who = 'away'")
    assert (days.run(by_hand, where="who = 'de'"), problems()) == ([], [])


def test_a_null_in_a_row_that_where_leaves_out_stops_nothing(days):
    sql(days.source, "INSERT INTO s VALUES (9, 9, NULL, 'fr')")
    assert days.run(where="who = 'de'") == [1, 2, 3]
    sql(days.source, "INSERT INTO s VALUES (10, 10, NULL, 'de')")
    with pytest.raises(SourceError, match="is NULL"):
        days.run(where="who = 'de'")


def test_a_table_that_is_emptied_and_filled_again_has_not_grown(days):
    days.run(by_hand)
    sql(days.source, "CREATE TABLE saved AS SELECT * FROM s")
    sql(days.source, "DELETE FROM s")
    days.run(by_hand)
    sql(days.source, "INSERT INTO s SELECT * FROM saved")
    days.run(by_hand)
    assert problems() == []
    ok("replay", "copy", "--all")


def test_a_taking_is_deducted_only_from_a_plain_copy(days):
    """The row leaves, is taken over and is replaced, all between two recounts."""
    days.with_keys().run()
    days.move(1, day=4), days.add(5)
    assert (days.run(), days.rows(), problems()) == ([4, 1], [1, 2, 3, 4, 5], [])


# lookback


@pytest.mark.parametrize("body", [None, through_python])
def test_with_a_lookback_a_late_row_is_seen_after_a_move(days, body):
    def run():
        return days.run(*filter(None, [body]), lookback="1h")

    days.with_keys()
    run()
    days.move(1, day=4)
    run()
    days.add(5)
    run()
    assert (5 in days.rows(), problems()) == ((False, ["late_rows"]) if body else (True, []))


def test_a_row_that_the_lookback_loads_is_not_late(days):
    days.with_keys().run(through_python, lookback="2h")
    days.add(5, day=3, hour=23)
    days.run(through_python, lookback="2h")
    days.until = 4
    for lookback in ("2h", "2h", "30h"):
        days.run(through_python, lookback=lookback)
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5], [])


def test_a_mending_leaves_alone_what_the_next_window_has_looked_back_at(days):
    days.add(5, day=1, hour=23)
    days.with_keys().run(lookback="2h")
    days.erase(5)
    days.add(6)
    assert (days.run(lookback="2h"), days.rows()) == ([1], [1, 2, 3, 4, 6])


# where=


@on_sources
@pytest.mark.parametrize(
    "where",
    [
        "who LIKE 'd%' OR who = ':x' -- this tenant",
        S.c.who.in_(["de", "50%"]) | (S.c.who == "a\\b'"),
        sa.column("who") == "de",
        sa.text("who = :who").bindparams(who="de"),
        sa.exists().where(sa.table("t", sa.column("who")).c.who == S.c.who),
    ],
    ids=["text", "expression", "bare", "bound", "subquery"],
)
def test_where_narrows_reads_and_counts(days, where):
    sql(days.source, "CREATE TABLE t AS SELECT 'de' AS who")
    days.add(9, who="fr")
    days.run(where=where)
    days.add(8, who="fr")
    assert days.run(where=where) == []
    days.add(5)
    assert (days.run(where=where), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5], [])
    assert [row["source_rows"] for row in increments("copy")] == [3, 1, 1]


def test_where_reaches_the_scripts_own_query_and_other_tenants_raise_nothing(days):
    days.add(9, who="fr")
    days.run(by_hand, where="who = 'de'", job={"tables": []})
    days.add(8, who="fr")
    days.run(by_hand, where="who = 'de'", job={"tables": []})
    assert (days.rows(), problems()) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"where": "WHERE who = 'de'"}, SourceError, "cannot apply where="),
        ({"where": "tenant = 'de'"}, SourceError, "tenant"),
        ({"where": " "}, UsageError, "takes a condition"),
        ({"where": True}, UsageError, "takes a condition"),
        ({"where": sa.table("t", sa.column("n")).c.n > 1}, UsageError, "not the tracked table"),
        ({"where": "v > 1", "db": None, "column": None}, UsageError, "Pass column="),
        ({"replay_late": "soon"}, UsageError, "replay_late"),
        ({"replay_late": "1d", "recount": False}, UsageError, "leave recount= on"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_loaded(days, options, error, words):
    with pytest.raises(error, match=words):
        days.run(**options)
    assert increments("copy") == []


# replay_late=


def test_replay_late_replays_what_was_loaded_within_that_time(days):
    days.run(by_hand), days.sum()
    days.add(5)
    days.run(by_hand)
    assert (days.run(by_hand, replay_late="35d"), days.sum(), problems()) == ([1], 15, [])
    age("receipted_at", days=36)
    days.add(6)
    assert days.run(by_hand, replay_late="35d") == []
    assert "longer ago than replay_late=" in problem("late_rows").text


def test_replay_late_drops_no_row_that_the_source_has_lost(days):
    days.run(by_hand, replay_late="35d")
    days.purge(1)
    days.run(by_hand, replay_late="35d")
    days.add(5), days.add(6)
    assert (days.run(by_hand, replay_late="35d"), days.rows()) == ([], [1, 2, 3, 4])
    assert "has also lost 1 row" in problem("late_rows").text


def test_a_waiting_replay_is_withdrawn_with_its_followers_once_replay_late_is_gone(days):
    upserts = {"upserts": True}
    days.run(by_hand, job=upserts)
    days.add(5)
    with days.job(**upserts) as job:
        days.windows(job, replay_late="35d")
    assert [row["status"] for row in increments("copy")] == ["queued"] * 3
    assert (days.run(by_hand, job=upserts), problems()) == ([], ["late_rows"])


# Counting.


@pytest.mark.servers("postgresql")
def test_every_window_is_counted_however_slow_the_source_is(days):
    slow = "SELECT * FROM s WHERE (SELECT pg_sleep(0.07)) IS NOT NULL"
    sql(days.source, f"CREATE VIEW slow AS {slow}")
    days.until = 20
    days.run(str, column="slow.at")
    assert None not in [row["source_rows"] for row in increments("copy")]
    days.add(5, day=19)
    days.run(str, column="slow.at")
    assert problems() == ["late_rows"]


def counts_sent(days, **options):
    """Run the job, and return how many statements counted rows in the source."""
    sent, source = [], sa.create_engine(days.source)
    sa.event.listen(source, "before_cursor_execute", lambda *call: sent.append(call[2]))
    days.run(db=source, **options)
    source.dispose()
    return sum("count(" in statement for statement in sent)


def test_a_recount_is_one_statement_whatever_the_history(days):
    days.run(size="30m")
    days.add(5, day=3)
    assert counts_sent(days, size="30m") == 1 + 1  # and one for the window that is mended
    assert days.rows() == [1, 2, 3, 4, 5]


def test_a_large_window_is_recounted_once_a_day(days, monkeypatch):
    monkeypatch.setattr(recount, "LARGE_WINDOW_ROWS", 1)
    days.run(), days.run()
    days.add(5), days.add(6, day=2)
    assert (days.run(), days.run()) == ([2], [])
    age("counted_at", days=1)
    assert days.run() == [1]


def test_a_count_that_fails_fails_no_run(days, caplog):
    def refuse(_connection, _cursor, statement, parameters, *_):
        return statement.replace("count(", "no_such_function("), parameters

    source = sa.create_engine(days.source)
    sa.event.listen(source, "before_cursor_execute", refuse, retval=True)
    with caplog.at_level(logging.WARNING):
        assert (days.run(db=source), days.run(db=source)) == ([1, 2, 3], [])
    source.dispose()
    assert "loaded uncounted" in caplog.text and "waits for a later run" in caplog.text
    days.run()
    assert [row["source_rows"] for row in increments("copy")] == [2, 1, 1]
    assert ControlDb().check() == []

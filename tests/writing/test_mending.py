"""A plain copy gains its late rows, and nothing else changes unasked."""

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, DatabaseError, ReplayRefused, RowsRefused, UsageError
from tests.support import sql
from tests.support.copies import Copy
from tests.support.days import S, commands, follow, plain, problem, problems, through_python
from tests.support.loads import Boom
from tests.support.loads import ledger as increments

pytest_plugins = ["tests.support.days"]
once = pytest.mark.servers("sqlite")


def test_late_rows_are_added_a_purged_row_stays_and_consumers_follow(either):
    either.run(), either.sum()
    either.purge(1)
    either.add(5), either.add(6)
    assert (either.run(), either.run()) == ([1], [])
    assert (either.rows(), either.sum(), problems()) == ([1, 2, 3, 4, 5, 6], 21, [])
    first = increments("copy")[0]
    assert (first["source_rows"], first["target_rows"]) == (3, 4)
    assert sql(either.target, "SELECT count(DISTINCT increment_id) FROM o") == [(3,)]


@once
def test_columns_that_the_script_has_quoted_make_a_plain_copy(control_url, tmp_path):
    copy = Copy(tmp_path, "quoted").create(1, 11)
    columns = [sa.Column(name, sa.Integer, quote=True) for name in ("ID", "N")]
    orders = sa.Table("orders", sa.MetaData(), *columns)

    def load():
        block = lambda window: window.write("orders", window.read(sa.select(orders)))  # noqa: E731
        return copy.load(block, plan={"column": orders.c.N})

    load()
    copy.add(2)
    assert (load(), copy.copied(), problems()) == ([0], [1, 2, 11], [])


@once
def test_old_values_are_updated_only_with_keys(either):
    either.run()
    sql(either.source, "UPDATE s SET v = 100 WHERE id = 1")
    either.add(5)
    either.run()
    assert either.rows("v") == [100 if either.keyed else 1, 2, 3, 4, 5]


@once
def test_a_row_after_a_shrinking_is_mended(either):
    either.run()
    either.purge(3)
    either.run()
    either.add(5, day=2), either.add(6, day=3)
    assert either.run() == [2, 3]
    assert (either.rows(), problems()) == ([1, 2, 3, 4, 5, 6], [])


def test_a_row_that_was_removed_from_the_target_stays_away(either):
    either.run()
    either.erase(1)
    either.add(5)
    assert either.run() == either.run() == []
    assert either.rows() == [2, 3, 4]
    assert "someone has removed 1 row from o" in problem("late_rows").text
    assert [words[0] for words in commands(problem("late_rows").move)] == ["accept", "replay"]


@once
def test_a_row_that_is_removed_while_the_mending_waits_stays_away(days):
    days.run()
    days.add(5)
    with days.job() as job:
        assert not days.windows(job).pending  # so the recount's work is left to the next run
    assert [row["status"] for row in increments("copy")] == ["queued", "done", "done"]
    days.erase(1)
    assert (days.run(), days.rows(), problems()) == ([], [2, 3, 4], ["late_rows"])


def test_a_row_that_moved_from_another_window_is_not_doubled(days):
    days.purge(2)
    days.run()
    days.move(1, day=3)
    assert (days.run(), days.run()) == ([3], [])
    assert (days.rows(), problems()) == ([1, 3, 4], ["late_rows"])
    follow(problem("late_rows").move, "replay")
    days.run()
    assert (days.rows(), problems()) == ([1, 3, 4], [])
    day_three = increments("copy")[2]["id"]
    assert days.rows("increment_id")[0] == day_three


@once
def test_a_keyed_row_that_is_dated_back_or_on_follows(days):
    days.with_keys().run(), days.sum()
    days.move(1, day=3, v=10), days.move(3, day=1, v=30), days.add(5)
    days.run()
    assert (days.rows("v"), days.sum(), problems()) == ([10, 2, 30, 4, 5], 51, [])


@once
def test_rows_that_move_to_an_archive_that_the_job_loads_too_are_there_once(days):
    def run():
        with days.job() as job:
            for name in ("s", "archive"):
                for window in days.windows(job, name):
                    with window:
                        plain(window)

    days.create_source("archive")
    days.add(9, day=2, table="archive")
    run()
    sql(days.source, "INSERT INTO archive SELECT * FROM s WHERE id < 3")
    days.purge(1, 2)
    run(), run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 9], ["late_rows"])
    follow(problem("late_rows").move, "replay")
    run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 9], [])


@once
def test_the_same_key_from_another_shard_is_another_row(days, new_database):
    shard = type(days)(new_database(), days.target)
    shard.create_source()
    shard.add(1)
    days.run(job={"work_item": "a"}), shard.run(job={"work_item": "b"})
    shard.add(2)
    shard.run(job={"work_item": "b"})
    assert (days.rows(), problems()) == ([1, 1, 2, 2, 3, 4], [])


@once
def test_a_row_that_changes_its_tenant_is_not_doubled(days):
    def run():
        for who in ("de", "fr"):
            days.run(job={"work_item": who}, where=f"who = '{who}'")

    run()
    days.move(1, day=1, who="fr")
    run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4], ["late_rows"])
    assert [words[0] for words in commands(problem("late_rows").move)] == ["accept"]


@once
def test_a_key_in_a_row_of_no_increment_is_not_doubled(days):
    days.run()
    days.add(5)
    sql(days.target, "INSERT INTO o (id) VALUES (5)")
    days.run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5], ["late_rows"])


@pytest.mark.servers("mariadb")
def test_a_collation_hides_no_late_row(days):
    sql(days.source, "ALTER TABLE s MODIFY id VARCHAR(9) COLLATE utf8mb4_bin")
    sql(days.target, "ALTER TABLE o MODIFY id VARCHAR(9) COLLATE utf8mb4_general_ci")
    days.add("ab", v=0)
    days.run()
    days.add("AB", v=0)
    days.run()
    assert sorted(days.rows()) == ["1", "2", "3", "4", "AB", "ab"]


def declared(days):
    return sa.Table("s", sa.MetaData(), autoload_with=sa.create_engine(days.source))


def with_counter(window):
    plain(window)
    window.connection.exec_driver_sql("UPDATE sums SET total = total + 1")


def with_source(window):
    window.source.exec_driver_sql("SELECT 1")
    plain(window)


def with_second_read(window):
    plain(window)
    list(window.read())


def with_checkpoint(window):
    plain(window)
    window.checkpoint()


def in_chunks(window):
    for chunk in window.chunks(window.read()):
        window.write("o", chunk)


def reading(*columns, change=lambda query: query):
    return lambda window: window.write("o", window.read(change(sa.select(*columns).select_from(S))))


PLAIN = {
    "some columns": reading(S.c.id, S.c.v),
    "bare names": reading(sa.column("ID"), sa.column("v")),
    "a star": reading(sa.literal_column("*")),
    "an order": reading(S, change=lambda query: query.order_by(S.c.v)),
    "a count": lambda window: (plain(window), window.count(seen=1)),
}
NOT_PLAIN = {
    "no key": reading(S.c.v),
    "a label": reading(S.c.v.label("id")),
    "an expression": reading(S.c.id, (S.c.v * 2).label("v")),
    "text": reading(sa.text("id, v")),
    "a filter": reading(S, change=lambda query: query.where(S.c.v > 0)),
    "distinct": reading(S, change=lambda query: query.distinct()),
    "a limit": reading(S, change=lambda query: query.limit(9)),
    "a join": reading(
        S, change=lambda query: query.join(sa.select(sa.literal(1)).subquery(), sa.true())
    ),
    "twice": lambda window: (plain(window), plain(window)),
    "a list": through_python,
    "chunks": in_chunks,
    "the connection": with_counter,
    "the source": with_source,
    "a second read": with_second_read,
    "a checkpoint": with_checkpoint,
}


@once
@pytest.mark.parametrize("name", [*PLAIN, *NOT_PLAIN])
def test_only_a_plain_copy_with_the_primary_key_is_mended(days, name):
    body = (PLAIN | NOT_PLAIN)[name]
    days.run(body)
    before = len(days.rows())
    days.add(5)
    outcome = (days.run(body), len(days.rows()) - before, problems())
    assert outcome == (([1], 1, []) if name in PLAIN else ([], 0, ["late_rows"]))


@once
def test_a_declared_table_and_two_copies_of_it_are_mended(days):
    table = declared(days)
    days.create_copy("latest", keyed=True)

    def both(window):
        plain(window)
        window.write("latest", window.read(sa.select(table.c.id, table.c.v)))

    how = {"job": {"keys": {"latest": "id"}}, "column": table.c.at}
    days.run(both, **how)
    days.move(1, day=4)
    days.run(both, **how)
    days.add(5)
    assert days.run(both, **how) == [1]
    assert (days.rows(), days.rows(table="latest")) == ([1, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5])
    assert problems() == []


@once
@pytest.mark.parametrize("name", [*NOT_PLAIN, "nothing"])
def test_what_else_the_script_does_this_time_is_rolled_back(either, name):
    sql(either.target, "INSERT INTO sums VALUES (0, NULL)")
    either.run()
    either.add(5)
    body = NOT_PLAIN.get(name, str)
    assert (either.run(body), either.run(body)) == ([1], [])
    assert (either.rows("v"), either.total()) == ([1, 2, 3, 4], 0)
    assert "no longer makes the plain copy" in problem("late_rows").text


@once
def test_a_mending_that_fails_has_one_try_for_each_count(days):
    def failing(window):
        raise Boom

    days.run()
    days.add(5)
    with pytest.raises(Boom):
        days.run(failing)
    assert (days.run(), problems()) == ([], ["late_rows"])
    sql(days.target, "CREATE UNIQUE INDEX once ON o (v)")
    days.add(6, v=1)
    with pytest.raises(RowsRefused):
        days.run()
    assert (days.run(), days.rows(), problems()) == ([], [1, 2, 3, 4], ["late_rows"])
    sql(days.source, "UPDATE s SET v = 6 WHERE id = 6")
    days.add(7)
    assert (days.run(), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5, 6, 7], [])


@once
@pytest.mark.parametrize("error", [Boom, DatabaseError])
def test_a_mending_that_has_failed_can_be_had_without_losing_a_purged_row(days, error):
    def failing(window):
        raise error("away")

    days.run()
    days.purge(1), days.add(5), days.add(6)
    with pytest.raises(error):
        days.run(failing)
    assert commands(problem("late_rows").move)[0][0] == "verify"
    if error is Boom:
        assert days.run() == []
        follow(problem("late_rows").move, "verify")
    assert (days.run(), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5, 6], [])


@once
@pytest.mark.parametrize(("verb", "rows"), [("accept", [1, 2, 3, 4]), ("replay", [2, 3, 4, 5])])
def test_a_replay_that_a_restore_undid_is_reported_if_it_is_refused(days, backups, verb, rows):
    days.run()
    restore = backups.take(days.target)
    days.add(5)
    ControlDb().replay("copy", increment=increments("copy")[0]["id"])
    days.run()
    days.purge(1)
    restore()
    ControlDb().reconcile("copy", days.target)
    with pytest.raises(ReplayRefused):
        days.run()
    assert (days.run(), days.rows(), problems()) == ([], [1, 2, 3, 4], ["target_changed"])
    follow(problem("target_changed").move, verb)
    days.run()
    assert (days.rows(), problems()) == (rows, [])


@once
@pytest.mark.parametrize("was_mended", [False, True])
def test_an_old_purge_lets_no_move_hide_a_late_row(days, was_mended):
    days.with_keys().run()
    days.purge(1)
    earlier = [8, 9] if was_mended else []
    for id in earlier:
        days.add(id)
    days.run()
    days.move(2, day=4), days.add(5)
    assert (days.run(), days.run()) == ([4, 1], [])
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5, *earlier], [])


@once
def test_a_move_that_was_counted_before_it_was_loaded_raises_nothing(days):
    days.with_keys().run(), days.sum(follow_replays=False)
    days.move(1, day=4)
    days.run(end="2024-01-04")
    assert (days.run(), days.run(), problems()) == ([4], [], [])


@once
@pytest.mark.parametrize(("then", "now"), [(None, "2h"), ("2h", None), ("2h", "5h")])
def test_a_mending_reads_what_was_counted_whatever_the_lookback_is_now(days, then, now):
    days.with_keys().add(9, hour=21)
    days.run(lookback=then)
    days.erase(9)
    days.add(5, day=2, hour=21)
    assert (days.run(lookback=now), days.run(lookback=now)) == ([2], [])
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5], [])


@once
@pytest.mark.parametrize("dialect", ["sqlite", "duckdb"])
def test_the_key_of_a_file_is_found_in_any_letter_case(days, tmp_path, dialect):
    days.source = f"{dialect}:///{tmp_path}/other.db"
    sql(days.source, "CREATE TABLE s (id INT PRIMARY KEY, v TIMESTAMP)")
    sql(days.source, "INSERT INTO s VALUES (1, '2024-01-01 12:00:00')")

    def keys(window):
        window.write("o", window.read(sa.select(sa.table("S", sa.column("id")))))

    days.run(keys, column="S.v")
    sql(days.source, "INSERT INTO s VALUES (5, '2024-01-01 12:00:00')")
    assert (days.run(keys, column="S.v"), days.rows(), problems()) == ([1], [1, 5], [])


@once
def test_a_stop_during_a_mending_uses_up_no_try(days):
    def run(who):
        return days.run(job={"work_item": who}, where=f"who = '{who}'")

    days.with_keys().add(9, who="fr")
    run("de"), run("fr")
    sql(days.source, "UPDATE s SET who = 'fr' WHERE id = 1")
    with pytest.raises(UsageError, match="shared_key"):
        run("fr")
    assert problems() == ["shared_key"]
    follow(problem("shared_key").move, "accept")
    assert (run("fr"), days.rows("who")[0], problems()) == ([1], "fr", [])


@once
def test_a_plain_copy_whose_job_never_mends_follows_replay_late(days):
    options = {"job": {"cleanup": lambda window: None}, "replay_late": "35d"}
    days.run(**options)
    days.add(5)
    assert (days.run(**options), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5], [])


def test_an_atomic_job_mends_and_goes_on_past_a_refusal(days):
    atomic = {"atomic": True}
    days.run(job=atomic)
    days.add(5), days.move(3, day=3), days.add(6, day=4)
    assert days.run(job=atomic) == [4, 1, 3]
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5, 6], ["late_rows"])


@once
def test_an_atomic_job_that_does_more_after_its_write_is_rolled_back_once(days):
    atomic = {"atomic": True}
    sql(days.target, "INSERT INTO sums VALUES (0, NULL)")
    days.run(job=atomic)
    days.add(5)
    with pytest.raises(ReplayRefused):
        days.run(with_counter, job=atomic)
    assert days.run(with_counter, job=atomic) == []
    assert (days.rows(), days.total(), problems()) == ([1, 2, 3, 4], 0, ["late_rows"])


@once
def test_an_atomic_job_that_holds_its_connection_makes_no_plain_copy(days):
    def run():
        with days.job(atomic=True) as job:
            held = job.connection
            for window in days.windows(job):
                with window:
                    plain(window)
                    held.exec_driver_sql("UPDATE sums SET total = total + 1")

    sql(days.target, "INSERT INTO sums VALUES (0, NULL)")
    run()
    days.add(5)
    run()
    assert (days.rows(), days.total(), problems()) == ([1, 2, 3, 4], 3, ["late_rows"])


@once
def test_workers_mend_too(days):
    def run():
        with days.job() as job:
            job.map(plain, days.windows(job), workers=2)

    run()
    days.add(5), days.move(3, day=3)
    run()
    assert (days.rows(), problems()) == ([1, 2, 3, 4, 5], ["late_rows"])
    assert "etlmanage replay copy --increment" in problem("late_rows").move


@once
@pytest.mark.parametrize(
    "options", [{"transient": ["o"]}, {"cleanup": lambda window: None}, {"upserts": True}]
)
def test_a_job_with_output_that_is_not_seen_is_not_mended(days, options):
    days.run(job=options)
    days.add(5)
    assert (days.run(job=options), problems()) == ([], ["late_rows"])


@once
def test_a_consumer_that_cannot_follow_prevents_it_until_it_is_retired(days):
    days.run(), days.sum(follow_replays=False)
    days.add(5)
    assert days.run() == []
    assert "its consumer sums does not follow" in problem("late_rows").text
    ControlDb().retire("sums")
    assert (days.run(), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5], [])

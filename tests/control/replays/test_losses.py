"""No replay or reset drops what the source has lost, unless told to. Previews say what goes."""

import pytest

from etlmanage import ControlDb, LedgerMismatch, ReplayRefused
from tests.support import cli, sql
from tests.support.days import commands, follow, plain, problem, problems, through_python
from tests.support.history import ok

pytest_plugins = ["tests.support.days"]
once = pytest.mark.servers("sqlite")
DAY_1 = {"start": "2024-01-01", "end": "2024-01-02"}


@once
def test_a_replay_is_refused_at_once_if_a_run_has_seen_the_loss(days):
    days.run(through_python)
    days.purge(1)
    days.run(through_python)
    days.add(5)
    with pytest.raises(ReplayRefused, match="has lost 1 row of increment"):
        ControlDb().replay("copy", all=True)
    assert "This would be refused" in ok("replay", "copy", "--all", "--dry-run")
    assert (days.run(through_python), days.rows()) == ([], [1, 2, 3, 4])
    ControlDb().replay("copy", **DAY_1, allow_shrink=True)
    days.run(through_python)
    assert (days.rows(), problems()) == ([2, 3, 4, 5], [])
    ControlDb().replay("copy", **DAY_1)


def test_a_plain_copy_knows_the_rows_that_new_ones_stand_in_for(days):
    days.run()
    days.purge(1), days.add(5)
    ControlDb().replay("copy", **DAY_1)
    with pytest.raises(ReplayRefused, match="would have lost 1 row"):
        days.run()
    assert (days.run(), days.rows()) == ([], [1, 2, 3, 4])


@once
def test_a_mending_does_not_make_the_loss_forgotten(days):
    days.run()
    days.purge(1), days.add(5), days.add(6)
    days.run()
    with pytest.raises(ReplayRefused, match="has lost 1 row"):
        ControlDb().replay("copy", **DAY_1)


@once
def test_a_loss_after_the_request_is_seen_before_cleanup_is_called(days):
    cleaned = []
    job = {"tables": [], "cleanup": cleaned.append}
    days.run(str, job=job)
    ControlDb().replay("copy", **DAY_1)
    days.purge(1)
    with pytest.raises(ReplayRefused, match="Nothing was cleared"):
        days.run(str, job=job)
    assert cleaned == []


@once
def test_with_keys_a_replay_drops_nothing_and_so_goes_through(days):
    days.with_keys().run(), days.sum()
    days.purge(1), days.move(3, day=4)
    days.run()
    ControlDb().replay("copy", all=True)
    assert (days.run(), days.rows(), days.sum()) == ([1, 2, 3, 4], [1, 2, 3, 4], 10)


@once
@pytest.mark.parametrize("is_seen", [True, False])
def test_consumers_keep_what_is_gone_from_both_sides(either, is_seen):
    either.run(), either.sum()
    either.purge(1)
    if is_seen:
        either.run()
    sql(either.target, "DELETE FROM o")
    with pytest.raises(LedgerMismatch, match="emptied"):
        either.run()
    if is_seen:
        assert [words[0] for words in commands(problem("emptied").move)] == ["accept", "replay"]
    with pytest.raises(ReplayRefused):
        ControlDb().replay("copy", all=True)
        either.run()
    assert either.sum() == 10


@once
def test_without_consumers_an_emptied_table_is_loaded_again_by_the_advised_command(either):
    either.run()
    either.purge(1)
    either.run()
    sql(either.target, "DELETE FROM o")
    with pytest.raises(LedgerMismatch) as stop:
        either.run()
    follow(stop.value, "replay")
    either.run()
    assert (either.rows(), problems()) == ([2, 3, 4], [])


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_no_advice_doubles_the_rows_of_a_table_that_was_swapped(days):
    sql(days.target, "CREATE INDEX by_increment ON o (increment_id)")
    days.run()
    sql(days.target, "UPDATE o SET increment_id = NULL")
    with pytest.raises(LedgerMismatch, match="would double them") as stop:
        days.run()
    assert [words[0] for words in commands(stop.value)] == ["accept"]
    follow(stop.value, "accept")
    days.add(5)
    days.run()
    assert [words[0] for words in commands(problem("late_rows").move)] == ["accept"]
    assert days.rows() == [1, 2, 3, 4]


@once
@pytest.mark.parametrize("is_seen", [True, False])
def test_a_reset_is_refused_before_it_clears_anything(either, is_seen):
    either.run(), either.sum()
    either.purge(1)
    if is_seen:
        either.run()
    assert "deletes 4 rows from o" in ok("reset", "copy", "--dry-run")
    with pytest.raises(ReplayRefused, match="has lost 1 row") as refusal:
        ControlDb().reset("copy")
        either.run()
    assert (either.rows(), either.sum()) == ([1, 2, 3, 4], 10)
    if not is_seen:
        follow(refusal.value, "reset")
        assert either.run() == []
    ok("reset", "copy", "--yes", "--allow-shrink")
    either.run()
    assert (either.rows(), either.sum(), problems()) == ([2, 3, 4], 9, [])


@once
def test_a_reset_sees_an_empty_source_as_a_loss(days):
    days.run()
    days.purge(1, 2, 3, 4)
    ControlDb().reset("copy")
    with pytest.raises(ReplayRefused, match="has lost 4 rows"):
        days.run()


@once
def test_rows_that_moved_on_or_that_the_job_deleted_are_no_loss_to_a_reset(days):
    def run():
        with days.job() as job:
            for window in days.windows(job):
                with window:
                    plain(window)
            job.delete_missing("o", sql(days.source, "SELECT id FROM s"))

    days.with_keys()
    run()
    days.move(1, day=4), days.purge(3)
    run()
    assert "deletes 3 rows from o" in ok("reset", "copy", "--yes")
    run()
    assert (days.rows(), problems()) == ([1, 2, 4], [])


@once
def test_a_reset_that_keeps_the_rows_still_protects_consumers(days):
    days.with_keys().run()
    days.purge(1)
    days.run()
    assert "keeps its rows" in ok("reset", "copy", "--keep-rows", "--dry-run")
    days.sum()
    assert "has lost 1 row" in cli("reset", "copy", "--keep-rows", "--yes").stderr


@once
def test_a_preview_counts_the_rows_of_each_table_and_consumer(days):
    def both(window):
        plain(window)
        window.write("latest", window.read())

    days.create_copy("latest", keyed=True)
    job = {"keys": {"latest": "id"}}
    days.run(both, job=job), days.sum()
    days.move(1, day=4)
    days.run(both, job=job)
    day_1 = ("copy", "--from", "2024-01-01", "--to", "2024-01-02", "--dry-run")
    retraction, replay = ok("retract", *day_1), ok("replay", *day_1, "--allow-shrink")
    assert "copy deletes 2 rows from o and 1 row from latest." in retraction
    assert "sums follows with 1 increment (1 row), and deletes 1 row from sums." in retraction
    assert "deletes 2 rows from o before it loads them again, and updates its rows" in replay


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize(("tables", "lookback"), [(["o", "o2"], None), (["o"], "2h")])
@pytest.mark.parametrize("is_purged", [True, False])
def test_rows_that_were_taken_over_hide_no_loss_and_are_none(days, tables, lookback, is_purged):
    def run():
        def copy(window):
            for table in tables:
                window.write(table, window.read())

        days.run(copy, job={"keys": dict.fromkeys(tables, "id")}, lookback=lookback)

    days.with_keys().create_copy("o2", keyed=True)
    days.add(9, hour=23)
    run()
    days.move(2, day=4)
    if is_purged:
        days.purge(1)
    run()
    assert (cli("reset", "copy", "--yes").exit_code != 0) == is_purged


@pytest.mark.servers("sqlite")
def test_rows_that_a_replay_has_kept_are_previewed_and_protected(days):
    days.run()
    days.purge(1, 2), days.add(5)
    ok("replay", "copy", "--from", "2024-01-01", "--to", "2024-01-02", "--keep-rows")
    assert (days.run(), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5], [])
    preview = " ".join(cli("reset", "copy", "--dry-run").output.split())
    assert "deletes 5 rows from o" in preview and "would be refused" in preview

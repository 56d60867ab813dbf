"""A consumer does not lose the rows that retention has removed from its input."""

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, LedgerMismatch, ReplayRefused, job_instance
from tests.support import sql
from tests.support.days import commands, follow, problem, problems
from tests.support.loads import ledger as increments

pytest_plugins = ["tests.support.days"]
once = pytest.mark.servers("sqlite")


@pytest.fixture
def pruned(days):
    """Day 1 holds 1000, 2000 and 1; day 2 holds 4. The thousands go, and the 1 moves on as 2."""
    days.purge(2, 3, 4)
    days.add(4, day=2), days.add(1000), days.add(2000)
    days.with_keys().run()
    assert days.sum() == 3005
    days.erase(1000, 2000)
    days.move(1, day=4, v=2)
    days.run()
    return days


def stop(days):
    with pytest.raises(LedgerMismatch, match="target_changed"):
        days.sum()
    assert problems() == ["target_changed"]
    return problem("target_changed")


def test_the_consumer_stops_before_it_takes_anything_newer(pruned):
    for _ in range(2):
        found = stop(pruned)
    assert pruned.total() == 3005 and "removed 2 rows of that input from o" in found.text
    assert [words[0] for words in commands(found.move)] == ["accept", "replay"]


@once
def test_accept_keeps_the_old_output_from_then_on_and_other_increments_still_follow(pruned):
    pruned.add(8, day=2), pruned.add(16, day=2), pruned.add(32, day=4)
    pruned.run()
    follow(stop(pruned).move, "accept")
    assert pruned.sum() == 3005 + 2 + 8 + 16 + 32
    pruned.erase(8)
    pruned.move(16, day=5), pruned.move(32, day=5)
    pruned.run()
    assert (pruned.sum(), problems()) == (3005 + 2 + 8 + 16 + 32 + 16, [])


@once
@pytest.mark.parametrize("is_pasted", [True, False])
def test_a_replay_drops_them_and_is_needed_once(pruned, is_pasted):
    found = stop(pruned)
    if is_pasted:
        follow(found.move, "replay")
    else:
        ControlDb().replay("sums", increment=increments("sums")[0]["id"])
    assert (pruned.sum(), problems()) == (6, [])


@once
def test_rows_that_come_back_end_the_stop(pruned):
    stop(pruned)
    ControlDb().replay("copy", start="2024-01-01", end="2024-01-02")
    pruned.run()
    assert (pruned.sum(), problems()) == (3006, [])


@once
def test_rows_that_were_gone_before_it_read_them_stop_nothing(days):
    days.add(5)
    days.with_keys().run()
    days.erase(1)
    assert days.sum() == 14
    days.move(2, day=4, v=20)
    days.run()
    assert (days.sum(), problems()) == (32, [])


@once
def test_no_other_redo_comes_before_the_stop(days):
    days.add(5, day=2)
    days.with_keys().run(), days.sum()
    days.erase(5)
    days.move(1, day=4), days.move(3, day=4)
    days.run()
    stop(days)
    assert days.total() == 15


@once
def test_a_consumer_with_keys_stops_before_its_new_increments_too(pruned):
    def latest():
        with job_instance("latest", target=pruned.target, keys={"latest": "id"}) as job:
            for taken in job.upstream("copy"):
                with taken:
                    rows = sa.text(f"SELECT id, v FROM o WHERE increment_id = {taken.key}")
                    taken.write("latest", taken.connection.execute(rows))

    pruned.create_copy("latest", keyed=True)
    pruned.add(5, day=2)
    pruned.run(), latest()
    pruned.erase(5)
    pruned.move(4, day=5, v=40)
    pruned.run()
    with pytest.raises(LedgerMismatch, match="target_changed"):
        latest()
    assert pruned.rows("v", "latest") == [2, 4, 5]


@once
def test_the_jobs_own_deletions_are_no_pruning_even_before_its_run_ends(days):
    days.with_keys().run(), days.sum()
    days.move(1, day=4)
    with days.job() as job:
        for window in days.windows(job):
            with window:
                window.write("o", window.read())
        job.delete_missing("o", [1, 3, 4])
        assert days.sum() == 8
    assert (days.sum(), problems()) == (8, [])


@once
def test_a_replay_of_the_consumer_is_refused_if_it_would_drop_them(days):
    days.run(), days.sum()
    days.erase(1)
    ControlDb().replay("sums", all=True)
    with pytest.raises(ReplayRefused, match="has lost 1 row"):
        days.sum()
    assert days.sum() == 10
    ControlDb().replay("sums", all=True, allow_shrink=True)
    assert days.sum() == 9


@pytest.mark.servers("postgresql")
def test_a_consumer_with_a_role_of_its_own_is_protected_too(pruned, server):
    pruned.target = server.new_role(pruned.target, "SELECT, INSERT, UPDATE, DELETE")
    with pytest.raises(LedgerMismatch, match="target_changed"):
        pruned.sum()
    assert sql(pruned.target, "SELECT sum(total) FROM sums") == [(3005,)]

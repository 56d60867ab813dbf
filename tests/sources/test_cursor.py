import pytest

from etlmanage import ControlDb, UsageError, job_instance
from tests.support.loads import Boom, ledger, statuses
from tests.support.rows import numbers, put


def sync(target, available, *, fail=None, start=0):
    """Read an API in pages of two. Its token is the number of the next row."""
    began = []
    with job_instance("sync", target=target, tables=["loaded"]) as job:
        for read in job.cursor("changes", start=start):
            with read:
                began.append(read.position)
                while read.position < available:
                    page = range(read.position, min(read.position + 2, available))
                    put(read, page)
                    if fail in page:
                        raise Boom
                    read.checkpoint(page.stop)
    return began


def test_each_run_reads_on_from_the_last_checkpoint(target):
    assert sync(target, 3) == [0]
    assert sync(target, 3, start=99) == [3]  # finds nothing, and keeps the token
    with pytest.raises(Boom):
        sync(target, 9, fail=3)
    with pytest.raises(Boom):
        sync(target, 9, fail=7)
    assert sync(target, 9) == [7]
    assert numbers(target) == list(range(9))
    assert [row["attempts"] for row in ledger("sync")] == [1, 1, 3]


def test_a_cursor_is_retracted_without_losing_its_token_and_never_replayed(target):
    for available in (2, 4, 6):
        sync(target, available)
    ids = [row["id"] for row in ledger("sync")]
    with pytest.raises(UsageError, match="cannot be replayed"):
        ControlDb().replay("sync", increment=ids[0])
    ControlDb().retract("sync", increment=ids)
    assert sync(target, 8) == [6]
    assert numbers(target) == [6, 7]
    assert statuses("sync") == ["skipped"] * 3 + ["done"]


def test_one_read_for_each_run_and_never_two_at_once(control_url):
    with job_instance("sync", concurrent=True) as job:
        plan = job.cursor("changes", start={"page": (1, "a")})
        assert len(plan) == 1
        for read in plan:
            with read, job_instance("sync", concurrent=True) as other:
                assert list(other.cursor("changes")) == []
                read.checkpoint({"page": (2, "b")})
        assert list(plan) == []
    with job_instance("sync") as job:
        for read in job.cursor("changes"):
            with read:
                assert read.position == {"page": (2, "b")}
                with pytest.raises(UsageError, match="load everything again"):
                    read.checkpoint(None)
    assert statuses("sync") == ["done", "done"]

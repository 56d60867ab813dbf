"""A target that is restored to before a mending."""

import pytest

from etlmanage import ControlDb, LedgerMismatch
from tests.support import sql
from tests.support.days import problems, through_python

pytest_plugins = ["tests.support.days"]


@pytest.mark.servers("sqlite")
def test_it_is_mended_again_and_keeps_the_row_that_the_source_has_purged(either, backups):
    either.run(), either.sum()
    restore = backups.take(either.target)
    either.purge(1)
    either.add(5), either.add(6)
    either.run(), either.sum()
    for _ in range(2):
        restore()
        with pytest.raises(LedgerMismatch, match="restored"):
            either.run()
        for job in ("copy", "sums", "copy"):
            ControlDb().reconcile(job, either.target)
        assert (either.run(), either.run()) == ([1], [])
        assert (either.rows(), either.sum(), problems()) == ([1, 2, 3, 4, 5, 6], 21, [])


@pytest.mark.servers("sqlite")
def test_it_is_mended_again_if_the_source_has_purged_a_row_since(days, backups):
    days.run()
    restore = backups.take(days.target)
    days.add(5)
    days.run()
    days.purge(1)
    restore()
    ControlDb().reconcile("copy", days.target)
    assert (days.run(), days.rows(), problems()) == ([1], [1, 2, 3, 4, 5], [])


@pytest.mark.servers("sqlite")
def test_a_replay_before_a_refused_mending_is_done_again_as_a_replay(days, backups):
    days.run()
    restore = backups.take(days.target)
    sql(days.source, "UPDATE s SET v = 10 WHERE id = 1")
    ControlDb().replay("copy", all=True)
    days.run()
    days.add(5)
    assert days.run(through_python) == [1]
    restore()
    ControlDb().reconcile("copy", days.target)
    days.run()
    assert days.rows("v") == [10, 2, 3, 4, 5]

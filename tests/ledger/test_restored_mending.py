"""A target that is restored to before a mending."""

import pytest

from etlmanage import ControlDb, LedgerMismatch
from tests.support.days import problems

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

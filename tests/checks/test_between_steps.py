import pytest

from etlmanage import LedgerMismatch, job_instance
from tests.support import sql
from tests.support.rows import put


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_table_that_is_emptied_between_two_steps_is_noticed(target):
    def load(step, end):
        for window in step.offset_windows("ids", start=0, end=end, size=10):
            with window:
                put(window, range(window.start, window.end))

    def run(end, between=lambda: None):
        with job_instance("load", target=target, tables=["loaded"]) as job:
            job.step("a", load, end)
            between()
            job.step("b", load, end)

    sql(target, "CREATE INDEX by_id ON loaded (increment_id)")
    run(10)
    with pytest.raises(LedgerMismatch, match="emptied"):
        run(20, between=lambda: sql(target, "DELETE FROM loaded"))

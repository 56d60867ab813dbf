"""`mass_delete`: what stops `delete_missing`, and what one `accept` lets through."""

import pytest

from etlmanage import ControlDb, SourceError, job_instance
from etlmanage.checks.mass_delete import is_covered, is_too_many
from etlmanage.targets.table_names import TableName
from etlmanage.writing.moments import Deletion
from tests.support import sql
from tests.support.days import follow, problem, problems
from tests.support.loads import Boom

on_sqlite = pytest.mark.servers("sqlite")
KILLED = """
    import os, signal, sys
    from etlmanage import job_instance
    from etlmanage.system import faults
    with job_instance("copy", target=sys.argv[1], keys={"o": "id"}) as job:
        list(job.offset_windows("ids", start=0, end=1, size=1))
        kill = lambda point: point == sys.argv[2] and os.kill(os.getpid(), signal.SIGKILL)
        faults.hooks.append(kill)
        job.delete_missing("o", range(int(sys.argv[3])))
"""


class Copy:
    """Each window adds 600 rows."""

    def __init__(self, target):
        self.target, self.windows = target, 1
        sql(target, "CREATE TABLE o (id INT PRIMARY KEY, increment_id BIGINT)")

    def run(self, present, then=lambda job: None, **options):
        with job_instance("copy", target=self.target, keys={"o": "id"}, **options) as job:
            for window in job.offset_windows("ids", start=0, end=self.windows, size=1):
                with window:
                    window.write("o", [{"id": window.start * 600 + n} for n in range(600)])
            deleted = job.delete_missing("o", present)
            then(job)
        return deleted

    def stop(self, present, **options):
        with pytest.raises(SourceError, match=r"Nothing was deleted \(mass_delete\)") as stop:
            self.run(present, **options)
        assert problems() == ["mass_delete"]
        return stop.value

    def rows(self):
        return sql(self.target, "SELECT count(*) FROM o")[0][0]


@pytest.fixture
def copy(target):
    made = Copy(target)
    made.run(range(600))
    return made


def deletion(rows, total, *, empty=False, share=0.5):
    table = TableName(None, "o")
    return Deletion(table=table, rows=rows, total=total, max_share=share, is_list_empty=empty)


@pytest.mark.parametrize(
    ("asked", "stops"),
    [
        (deletion(2, 3), False),
        (deletion(100, 101, share=0), False),
        (deletion(101, 102), True),
        (deletion(500, 1000), False),
        (deletion(501, 1000), True),
        (deletion(3, 3, empty=True), True),
        (deletion(0, 0, empty=True), False),
        (deletion(900, 900, empty=True, share=1), False),
    ],
)
def test_what_is_too_many(asked, stops):
    assert is_too_many(asked) is stops


@pytest.mark.parametrize(
    ("accepted", "asked", "is_allowed"),
    [
        (deletion(299, 300), deletion(299, 300), True),
        (deletion(299, 300), deletion(290, 300), True),
        (deletion(299, 300), deletion(310, 320), True),
        (deletion(299, 300), deletion(300, 300, empty=True), False),
        (deletion(300, 300, empty=True), deletion(305, 305, empty=True), True),
        (deletion(6000, 10_000), deletion(6200, 10_000), True),
        (deletion(6000, 10_000), deletion(9900, 10_000), False),
        (deletion(6000, 10_000), deletion(3900, 4000), False),
    ],
)
def test_what_an_accept_covers(accepted, asked, is_allowed):
    assert is_covered(asked, accepted) is is_allowed


@pytest.mark.parametrize("atomic", [False, True])
def test_one_accept_lets_a_mass_deletion_through(copy, atomic):
    error = copy.stop([0], atomic=atomic)
    assert "599 of this job's 600 rows in o" in str(error)
    copy.stop([0], atomic=atomic)
    assert copy.rows() == 600
    follow(problem("mass_delete").move, "accept")
    assert (copy.run([0, 1], atomic=atomic), copy.rows(), problems()) == (598, 2, [])


@on_sqlite
def test_a_few_rows_just_go_unless_the_list_is_empty(copy):
    for left in (300, 150, 75, 3, 1):
        copy.run(range(left))
    assert (copy.rows(), problems()) == (1, [])
    follow(copy.stop([]), "accept")
    assert (copy.run([]), problems()) == (1, [])


@on_sqlite
@pytest.mark.parametrize("is_accepted", [False, True])
def test_it_ends_when_the_rows_return(copy, is_accepted):
    error = copy.stop([0])
    if is_accepted:
        follow(error, "accept")
    assert (copy.run(range(600)), problems()) == (0, [])
    copy.stop([0])


@on_sqlite
def test_an_accept_covers_no_list_that_has_become_empty(copy):
    follow(copy.stop([0]), "accept")
    copy.stop([])
    assert copy.rows() == 600


@on_sqlite
def test_an_accept_covers_no_second_deletion(copy):
    follow(copy.stop([0]), "accept")
    copy.run([0])
    copy.windows = 2
    with job_instance("copy", target=copy.target, keys={"o": "id"}) as job:
        for window in job.offset_windows("ids", start=0, end=2, size=1):
            with window:
                window.write("o", [{"id": id} for id in range(1, 600)])
    copy.stop([0])
    assert copy.rows() == 600


@on_sqlite
def test_an_accept_outlasts_a_run_that_is_rolled_back(copy):
    def fail(job):
        job.delete_missing("o", [0])
        raise Boom

    follow(copy.stop([0]), "accept")
    with pytest.raises(Boom):
        copy.run([0], fail, atomic=True)
    assert (copy.run([0], atomic=True), problems()) == (599, [])


@on_sqlite
def test_an_accept_outlasts_a_kill_before_the_commit(copy, script):
    follow(copy.stop(range(250)), "accept")
    script.run(KILLED, copy.target, "before target checkpoint", 250, check=False)
    assert copy.rows() == 600
    assert (copy.run(range(250)), problems()) == (350, [])


@on_sqlite
def test_an_accept_is_used_up_by_a_run_that_is_killed_after_the_commit(copy, script):
    follow(copy.stop(range(250)), "accept")
    script.run(KILLED, copy.target, "after target checkpoint", 250, check=False)
    assert copy.rows() == 250
    copy.stop([0])
    assert copy.rows() == 250


@on_sqlite
def test_a_stop_in_a_step_is_one_problem_too(copy):
    def run():
        with job_instance("copy", target=copy.target, keys={"o": "id"}) as job:
            return job.step("delete", lambda step: step.delete_missing("o", [0]))

    with pytest.raises(SourceError):
        run()
    assert problems() == ["mass_delete"]
    follow(problem("mass_delete").move, "accept")
    assert (run(), ControlDb().check()) == (599, [])

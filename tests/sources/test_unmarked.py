import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, UsageError, job_instance
from tests.support import engine, sql
from tests.support.loads import Boom, ledger, read
from tests.support.rows import numbers, put

INBOX = sa.Table(
    "inbox",
    sa.MetaData(),
    sa.Column("n", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("increment_id", sa.BigInteger),
)


@pytest.fixture
def inbox(target):
    sql(target, sa.schema.CreateTable(INBOX))

    def arrive(*ns):
        with engine(target).begin() as db:
            db.execute(sa.insert(INBOX), [{"n": n} for n in ns])

    return arrive


def drain(target, *, fail=None, column="inbox.increment_id"):
    batches = []
    with job_instance("drain", target=target, tables=["inbox", "loaded"]) as job:
        for rows in job.unmarked_rows("inbox", column=column, size=2):
            with rows:
                mine = sa.select(sa.column("n")).select_from(INBOX).where(rows.where())
                batches.append(sorted(rows.connection.scalars(mine)))
                put(rows, batches[-1])
                if fail in batches[-1]:
                    raise Boom
    return batches


def test_each_row_is_stamped_once_and_a_retry_gets_the_same_rows(target, inbox):
    inbox(1, 2, 3, 4, 5)
    with job_instance("drain", target=target) as job:
        assert len(job.unmarked_rows("inbox", column=INBOX.c.increment_id, size=2)) == 3
    assert sql(target, "SELECT count(increment_id) FROM inbox") == [(0,)]
    with pytest.raises(Boom):
        drain(target, fail=3, column=INBOX.c.increment_id)
    inbox(0)
    assert drain(target) == [[3, 4], [0, 5]]
    assert drain(target) == []
    both = "SELECT n, increment_id FROM {} ORDER BY n"
    assert sql(target, both.format("loaded")) == sql(target, both.format("inbox"))


def test_clearing_never_deletes_the_input_rows(target, inbox):
    inbox(1, 2, 3)
    drain(target)
    first, second = (row["id"] for row in ledger("drain"))
    ControlDb().replay("drain", increment=first)
    ControlDb().retract("drain", increment=second)
    assert drain(target) == [[1, 2]]
    assert (numbers(target, "inbox"), numbers(target)) == ([1, 2, 3], [1, 2])


def test_skipped_rows_keep_their_stamp_and_come_back_with_a_replay(target, inbox):
    inbox(1, 2, 3)
    with pytest.raises(Boom):
        drain(target, fail=1)
    [poison] = ControlDb().skip("drain", increment=ledger("drain")[0]["id"], reason="bad row")
    assert drain(target) == [[3]]
    ControlDb().replay("drain", increment=poison.id)
    assert drain(target) == [[1, 2]]


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_workers_side_by_side_stamp_each_row_once(target, inbox):
    inbox(*range(40))
    with job_instance("drain", target=target) as job:
        plan = job.unmarked_rows("inbox", column="inbox.increment_id", size=3)
        job.map(lambda rows: put(rows, read(rows, "inbox")), plan, workers=4)
    assert numbers(target) == list(range(40))


def test_the_marker_is_found_in_a_join_and_under_a_name_with_a_dot(target):
    inbox = INBOX.to_metadata(sa.MetaData(), name="in.box")
    sql(target, sa.schema.CreateTable(inbox))
    sql(target, inbox.insert().values(n=1))
    sql(target, "INSERT INTO loaded VALUES (1, 0)")
    loaded = sa.table("loaded", sa.column("n"))
    joined = sa.select(inbox.c.n).join(loaded, loaded.c.n == inbox.c.n)
    with job_instance("drain", target=target) as job:
        with next(iter(job.unmarked_rows("in", column='"in.box".increment_id', size=2))) as rows:
            assert rows.connection.scalars(joined.where(rows.where())).all() == [1]


@pytest.mark.servers("sqlite")
def test_bad_arguments_name_the_cause(target):
    with job_instance("drain") as job, pytest.raises(UsageError, match="Pass target="):
        job.unmarked_rows("inbox", column="inbox.increment_id", size=2)
    with job_instance("drain", target=target) as job:
        with pytest.raises(UsageError, match="column of a table"):
            job.unmarked_rows("inbox", column="increment_id", size=2)
        with pytest.raises(UsageError, match="at least 1"):
            job.unmarked_rows("inbox", column="inbox.increment_id", size=0)

"""Only etlmanage ends a load's transaction, and it asks the server what is in it."""

from contextlib import suppress

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from etlmanage import DatabaseError, UsageError, job_instance
from tests.support import engine, sql
from tests.support.loads import load_one, statuses
from tests.support.rows import numbers, put

pytestmark = pytest.mark.each_server

NOT_YOURS = "do not commit it or roll it back"


def run(item, text):
    item.dbapi.cursor().execute(text)


def insert(n):
    return f"INSERT INTO loaded VALUES ({n}, 0)"


def in_own_transaction(item):
    with item.connection.begin():
        pass


def by_session(item):
    with Session(item.connection) as session:
        session.execute(sa.select(1))
        session.rollback()


COMMITS = {
    "commit()": lambda item: item.connection.commit(),
    "begin()": in_own_transaction,
    "SQL": lambda item: item.connection.execute(sa.text("/* done */ commit")),
    "driver SQL": lambda item: item.connection.exec_driver_sql("COMMIT"),
    "dbapi": lambda item: item.dbapi.commit(),
    "pool": lambda item: item.connection.connection.commit(),
    "transaction": lambda item: item.connection.get_transaction().commit(),
    "cursor": lambda item: run(item, "COMMIT"),
}
ROLLBACKS = {
    "rollback()": lambda item: item.connection.rollback(),
    "session": by_session,
    "dbapi": lambda item: item.dbapi.rollback(),
    "cursor": lambda item: run(item, "ROLLBACK"),
}


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "firebird")
def test_a_script_that_commits_is_told_not_to_and_commits_nothing(target):
    for name, commit in COMMITS.items():
        with pytest.raises(UsageError, match=f"{NOT_YOURS}.*checkpoint"):
            load_one(target, lambda item, commit=commit: (put(item, [1]), commit(item)), name)
    with pytest.raises(UsageError, match=NOT_YOURS), job_instance("own", target=target) as job:
        put(job, [1])
        job.dbapi.commit()
    assert numbers(target) == []


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "firebird")
def test_a_script_that_rolls_back_is_never_done_and_commits_nothing_afterwards(target):
    for name, rollback in ROLLBACKS.items():
        if (target[:5], name) in (("mysql", "dbapi"), ("mysql", "cursor"), ("postg", "dbapi")):
            continue  # it is refused unseen, and all of the work stands

        def body(item, rollback=rollback):
            put(item, [1])
            for act in (rollback, lambda item: run(item, insert(2)), COMMITS["dbapi"]):
                with suppress(Exception):
                    act(item)

        with pytest.raises((UsageError, DatabaseError)):
            load_one(target, body, name)
        assert (numbers(target), statuses(name)) == ([], ["failed"])


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "pgbouncer")
def test_a_commit_for_each_row_with_a_rollback_on_error_commits_nothing(target):
    def body(item):
        for n in range(4):
            try:
                run(item, insert(n))
                item.dbapi.commit()
            except Exception:
                item.dbapi.rollback()

    for _ in range(2):
        with pytest.raises(UsageError, match=NOT_YOURS):
            load_one(target, body)
    assert numbers(target) == []


@pytest.mark.servers("duckdb", "postgresql")
def test_a_commit_in_the_middle_of_a_text_commits_nothing(target):
    text = f"{insert(1)}; COMMIT; {insert(2)}"
    for send in (
        lambda item: item.dbapi.execute(text),
        lambda i: i.connection.exec_driver_sql(text),
    ):
        with pytest.raises(Exception, match=NOT_YOURS):
            load_one(target, send)
    assert numbers(target) == []


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("through", ["connection", "dbapi"])
def test_savepoints_commit_nothing_once_sqlite_has_rolled_back_by_itself(target, through):
    sql(target, "CREATE TABLE once (n INTEGER PRIMARY KEY ON CONFLICT ROLLBACK)")

    def body(item):
        send = item.dbapi.execute if through == "dbapi" else item.connection.exec_driver_sql
        for n in (1, 1, 2, 3):
            with suppress(Exception):
                send("SAVEPOINT row")
                send("INSERT INTO once VALUES (?)", (n,))
                send("RELEASE row")

    with pytest.raises(UsageError, match=NOT_YOURS):
        load_one(target, body)
    assert numbers(target, "once") == []


@pytest.mark.servers("sqlite")
def test_a_full_disk_under_a_step_that_skips_loads_no_row_twice(target):
    sql(target, "CREATE TABLE wide (n INTEGER, pad TEXT)")

    def write(step, ns):
        rows = [{"n": n, "pad": "x" * (10**6 if n == 3 else 1)} for n in ns]
        step.connection.execute(sa.text("INSERT INTO wide VALUES (:n, :pad)"), rows)

    def load(pages):
        limited = engine(target)
        limit = f"PRAGMA max_page_count = {pages}"
        sa.event.listen(limited, "connect", lambda driver, _: driver.execute(limit))
        with job_instance("load", target=limited) as job:
            job.chunked("rows", read=lambda step: range(8), write=write, skip=sa.exc.DBAPIError)

    with pytest.raises(UsageError, match="disk is full"):
        load(60)
    assert numbers(target, "wide") == []
    load(100_000)
    assert numbers(target, "wide") == list(range(8))


def test_work_through_a_kept_driver_connection_is_not_taken_for_idle(target):
    with pytest.raises(UsageError, match="uncommitted work"):
        with job_instance("load", target=target) as job:
            cursor = job.dbapi.cursor()
            cursor.execute(insert(1))
            job.checkpoint(1)
            cursor.execute(insert(2))
            job.step("notify", lambda step: None)
    assert numbers(target) == [1]


HIDDEN_WRITES = {
    "sqlite": ["WITH one AS (SELECT 1) INSERT INTO loaded SELECT 1, 0 FROM one"],
    "duckdb": [f"SET threads = 2; {insert(1)}", f"EXPLAIN ANALYZE {insert(1)}"],
    "postgresql": [f"SET LOCAL work_mem = '5MB'; {insert(1)}", "SELECT writes()"],
    "mysql": ["SELECT writes()", "SET @n = writes()"],
}
FUNCTIONS = {
    "postgresql": f"CREATE FUNCTION writes() RETURNS int AS '{insert(1)}; SELECT 1' LANGUAGE sql",
    "mysql": f"CREATE FUNCTION writes() RETURNS int BEGIN {insert(1)}; RETURN 1; END",
}


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_write_is_seen_whatever_its_first_word(target):
    kind = sa.make_url(target).get_backend_name()
    if kind in FUNCTIONS:
        sql(target, FUNCTIONS[kind])
    for text in HIDDEN_WRITES[kind]:
        with pytest.raises(UsageError, match="uncommitted work"):
            with job_instance("load", target=target) as job:
                job.connection.execute(sa.text(text)).close()
                job.step("notify", lambda step: None)


def test_a_transaction_that_has_only_read_is_idle(target):
    with job_instance("load", target=target) as job:
        cursor = job.dbapi.cursor()
        cursor.execute(insert(1))
        job.checkpoint(1)
        cursor.execute("SELECT n FROM loaded")
        cursor.fetchall()
        job.connection.execute(
            sa.text("WITH a AS (SELECT 'insert' AS w FROM loaded) SELECT * FROM a")
        ).all()
        job.step("more", lambda step: put(step, [2]))
    assert numbers(target) == [1, 2]


def test_a_driver_connection_that_was_kept_past_a_step_takes_no_write_in_silence(target):
    with job_instance("load", target=target) as job:
        kept = job.dbapi
        job.step("first", lambda step: put(step, [1]))
        with pytest.raises(Exception, match=r"(?i)closed|NoneType|^\(0, ''\)$"):
            kept.cursor().execute(insert(2))
    assert numbers(target) == [1]


@pytest.mark.servers("postgresql")
def test_a_write_to_a_foreign_table_is_not_taken_for_idle(target, server):
    url = sa.make_url(target)
    for statement in (
        "CREATE EXTENSION postgres_fdw",
        "CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw"
        f" OPTIONS (host '{url.host}', port '{url.port}', dbname '{url.database}')",
        f"CREATE USER MAPPING FOR etl SERVER here OPTIONS (user 'etl', password '{url.password}')",
        "CREATE FOREIGN TABLE far (n bigint) SERVER here OPTIONS (table_name 'loaded')",
        "GRANT ALL ON far TO etl",
    ):
        sql(server.admin_url(target), statement)
    with pytest.raises(UsageError, match="uncommitted work"):
        with job_instance("load", target=target) as job:
            job.connection.execute(sa.text("INSERT INTO far VALUES (1)"))
            job.step("notify", lambda step: None)


@pytest.mark.servers("postgresql")
def test_a_cursor_of_another_class_commits_nothing_either(target):
    def body(item):
        for n in range(3):
            with suppress(psycopg.Error):
                psycopg.ClientCursor(item.dbapi).execute(insert(n))
                item.dbapi.commit()
        raise KeyError

    with pytest.raises(KeyError):
        load_one(target, body)
    assert numbers(target) == []

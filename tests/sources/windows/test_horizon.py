"""No window ends past a point where a row may still be committed."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, SourceError, job_instance
from etlmanage.ledger.schema.tables import source
from etlmanage.sources.windows import horizon
from tests.support import Postgres, engine, sql, wait_until
from tests.support.shop import IDS, UTC, mark

pytest_plugins = ["tests.support.shop_fixtures"]
pytestmark = [pytest.mark.each_server, pytest.mark.usefixtures("short_wait")]

by_time_and_id = pytest.mark.parametrize("by", ["time", "id"])
with_many_writers = pytest.mark.servers("postgresql", "mariadb")
OLD = {1: "2024-01-01 10:00:00.000"}
REAL_WAIT = horizon.WAIT


def held_back():
    """What `check` would say if it had lasted long enough."""
    is_held = source.c.held_since.is_not(None)
    long_ago = datetime.now(UTC) - timedelta(minutes=16)
    sql(os.environ["ETLMANAGE_URL"], sa.update(source).where(is_held).values(held_since=long_ago))
    return [problem.text for problem in ControlDb().check() if problem.kind == "held_back"]


def refused_without_a_lag(shop, why, by="time", **options):
    with pytest.raises(SourceError, match=f"cannot show its open transactions: .*{why}.*pass lag="):
        shop.load(by, lag=None, **options)
    return shop.load(by, lag=0, **options)


@pytest.mark.servers("postgresql", "pgbouncer", "mariadb")
@by_time_and_id
@pytest.mark.parametrize(("ending", "rows"), [("commit", [7, 8]), ("rollback", [8])])
def test_a_row_that_commits_after_a_later_one_is_loaded_once(shop, by, ending, rows):
    shop.create()
    slow = shop.begin(7)
    shop.insert(8)
    assert shop.load(by) == []
    getattr(slow, ending)()
    assert shop.load(by) == rows
    assert shop.load(by) == []


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_row_of_sqlites_one_writer_is_waited_for(shop, journal):
    sql(shop.url, f"PRAGMA journal_mode = {journal}")
    shop.create("time", OLD)
    slow = shop.begin(7)
    assert shop.load() == []
    assert shop.load("id", name="ids") == [1]
    slow.commit()
    assert shop.load() == [1, 7]
    assert shop.load("id", name="ids") == [7]


@pytest.mark.servers("sqlite")
def test_a_restart_of_the_write_ahead_log_is_not_taken_for_a_commit(shop):
    sql(shop.url, "PRAGMA journal_mode = WAL")
    writer = shop.connect()
    writer.exec_driver_sql("PRAGMA cache_size = 1")
    shop.create("time", OLD)
    writer.exec_driver_sql("CREATE TABLE bulk (b)")
    writer.exec_driver_sql("PRAGMA wal_checkpoint")
    shop.begin(7, writer)
    looks, source = [], engine(shop.url)

    def spill(statement):
        looks.append(statement)
        if statement == "PRAGMA busy_timeout" and looks.count(statement) == 2:
            writer.exec_driver_sql("INSERT INTO bulk VALUES (zeroblob(1000000))")

    sa.event.listen(source, "connect", lambda driver, _: driver.set_trace_callback(spill))
    assert shop.load(db=source) == []
    assert writer.scalar(sa.text("SELECT count(*) FROM bulk")) == 1
    writer.commit()
    assert shop.load() == [1, 7]


def test_a_transaction_that_ends_during_the_wait_holds_nothing_back(shop, monkeypatch):
    monkeypatch.setattr(horizon, "WAIT", 60)
    shop.create("time", OLD)
    slow, pause = shop.begin(7), time.sleep

    def commit_and_pause(seconds):
        slow.commit()
        pause(seconds)

    monkeypatch.setattr(time, "sleep", commit_and_pause)
    assert shop.load() == [1, 7]
    assert held_back() == []


@pytest.mark.servers("sqlite", "postgresql", "pgbouncer", "mariadb")
def test_a_transaction_that_stays_open_is_logged_and_reported(shop, caplog):
    shop.create("time", OLD)
    assert shop.load() == [1]
    before, slow = mark(), shop.begin(7)
    assert shop.load() + shop.load() == []
    assert mark() == before
    who = {"sqlite": "the file's writer", "postgresql": "of role etl", "mariadb": "connection"}
    assert ControlDb().check() == []
    [problem] = held_back()
    assert who[shop.kind] in problem
    assert who[shop.kind] in caplog.text
    slow.commit()
    assert shop.load() == [7]
    assert held_back() == []


@pytest.mark.servers("postgresql")
def test_with_default_settings_a_row_that_is_later_than_the_lag_is_not_lost(shop, monkeypatch):
    monkeypatch.setattr(horizon, "WAIT", REAL_WAIT)
    shop.create()
    slow = shop.begin(7)
    shop.insert(8)
    stamped = datetime.now(UTC)
    assert shop.load(lag=None) == []
    wait_until(lambda: datetime.now(UTC) > stamped + timedelta(seconds=5))
    monkeypatch.setattr(horizon, "WAIT", 0.1)
    assert shop.load(lag=None) == []
    slow.commit()
    assert shop.load(lag=None) == [7, 8]


@pytest.mark.servers("postgresql")
def test_a_role_that_sees_when_a_transaction_began_loads_all_before_that(shop):
    shop.create("time", OLD)
    slow = shop.begin(7)
    shop.insert(8)
    assert shop.load(db=shop.url, end="2024-02-01") == [1]
    assert held_back() == []
    assert shop.load(db=shop.url) == []
    assert mark() == slow.scalar(sa.text("SELECT now()"))
    slow.commit()
    assert shop.load(db=shop.url) == [7, 8]


@with_many_writers
def test_a_transaction_is_reported_although_ids_wait_for_a_lag(shop):
    shop.create("time", OLD)
    shop.begin(7)
    wait_until(lambda: shop.load("id", lag=0.5) or held_back(), interval=0.2)
    assert held_back()


@with_many_writers
def test_a_transaction_holds_nothing_back_when_there_is_nothing_new(shop):
    shop.create("time", OLD)
    assert shop.load("id") == [1]
    shop.begin(7)
    assert shop.load("id") == []
    assert held_back() == []


@pytest.mark.parametrize("by", ["time", "id"])
def test_the_mark_keeps_moving_while_some_transaction_is_always_open(shop, by):
    shop.create()
    loaded, last = [], shop.begin(1)
    for id in (2, 3, 4):
        loaded += shop.load(by)
        following = None if shop.kind == "sqlite" else shop.begin(id)
        last.commit()
        last = following or shop.begin(id)
    loaded += shop.load(by)
    assert loaded in ([1, 2], [1, 2, 3])
    last.commit()
    assert loaded + shop.load(by) == [1, 2, 3, 4]


@by_time_and_id
def test_the_scripts_own_older_snapshot_misses_no_row(shop, by):
    if shop.kind == "sqlite":
        sql(shop.url, "PRAGMA journal_mode = WAL")
    shop.create("time", OLD)
    level = "SERIALIZABLE" if shop.kind == "sqlite" else "REPEATABLE READ"
    source = engine(shop.db, isolation_level=level, poolclass=sa.QueuePool)
    with source.connect() as own:
        if shop.kind == "sqlite":
            own.exec_driver_sql("BEGIN")
        own.execute(IDS).all()
        shop.insert(2)
        loaded = shop.load(by, db=source)
        assert own.scalars(IDS).all() == [1]
    assert loaded + shop.load(by, db=source) == [1, 2]
    assert by == "time" or loaded == [1, 2]  # a reader holds no id
    source.dispose()


@with_many_writers
def test_a_transaction_that_has_only_read_so_far_is_still_waited_for_once_it_writes(shop):
    shop.create("time", OLD)
    slow = shop.connect()
    stamp = slow.scalar(sa.text("SELECT CURRENT_TIMESTAMP(6) FROM events"))
    assert shop.load() == []
    slow.execute(sa.text("INSERT INTO events VALUES (7, :at)"), {"at": stamp})
    assert shop.load() == []
    slow.commit()
    assert shop.load() == [1, 7]


@pytest.mark.servers("postgresql")
def test_an_id_that_is_drawn_and_not_yet_inserted_is_waited_for(shop):
    shop.create()
    sql(shop.url, "CREATE SEQUENCE ids")
    slow = shop.connect()
    drawn = slow.scalar(sa.text("SELECT nextval('ids')"))
    shop.insert("nextval('ids')")
    assert shop.load("id") == []
    shop.begin(drawn, slow).commit()
    assert shop.load("id") == [1, 2]


@with_many_writers
@by_time_and_id
def test_a_transaction_is_followed_into_its_prepared_state(shop, by):
    shop.create()
    slow = shop.connect(isolation_level="AUTOCOMMIT")
    begin, prepare, commit = {
        "postgresql": ("BEGIN", ["PREPARE TRANSACTION 'x'"], "COMMIT PREPARED 'x'"),
        "mariadb": ("XA START 'x'", ["XA END 'x'", "XA PREPARE 'x'"], "XA COMMIT 'x'"),
    }[shop.kind]
    slow.exec_driver_sql(begin)
    shop.begin(7, slow)
    shop.insert(8)
    assert shop.load(by) == []
    for statement in prepare:
        slow.exec_driver_sql(statement)
    slow.invalidate()
    try:
        assert shop.load(by) + shop.load(by) == []
        assert ("prepared transaction 'x'" if "PREP" in commit else "XA") in held_back()[0]
    finally:
        shop.connect(isolation_level="AUTOCOMMIT").exec_driver_sql(commit)
    assert shop.load(by) == [7, 8]


@pytest.mark.servers("mariadb")
@pytest.mark.parametrize("through_function", [False, True])
def test_a_statement_that_waits_for_a_table_lock_is_waited_for(shop, through_function):
    shop.create("time", OLD)
    sql(shop.url, "CREATE TABLE other (id INT)")
    statement = "INSERT INTO events SELECT 7, NOW(6) FROM other"
    if through_function:
        sql(shop.url, f"CREATE FUNCTION f() RETURNS INT BEGIN {statement}; RETURN 1; END")
        statement = "SELECT f()"
    locker, slow = shop.connect(isolation_level="AUTOCOMMIT"), shop.connect()
    locker.exec_driver_sql("INSERT INTO other VALUES (1)")
    locker.exec_driver_sql("LOCK TABLES other WRITE")
    waiting = "SELECT 1 FROM information_schema.processlist WHERE state LIKE 'Waiting for table%'"
    with ThreadPoolExecutor(1) as pool:
        insert = pool.submit(slow.exec_driver_sql, statement)
        try:
            wait_until(lambda: sql(shop.url, waiting))
            assert shop.load() == []
        finally:
            locker.exec_driver_sql("UNLOCK TABLES")
        insert.result()
    assert shop.load() == []  # the statement is over, its transaction is not
    slow.commit()
    assert shop.load() == [1, 7]


@pytest.mark.servers("mariadb")
def test_jobs_that_consult_one_server_at_once_do_not_starve_each_other(shop, monkeypatch):
    monkeypatch.setattr(horizon, "WAIT", 60)
    shop.create("time", OLD)

    def pending(name):
        with job_instance(name) as job:
            return len(shop.plan(job, lag=None))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(pending, "abcdefghijklmnop")) == [1] * 16


@pytest.mark.servers("mariadb")
@by_time_and_id
def test_a_user_without_process_needs_a_lag(shop, by):
    shop.create("time", OLD)
    assert refused_without_a_lag(shop, "GRANT PROCESS", by, db=shop.server.new_role(shop.url)) == [
        1
    ]


@pytest.mark.servers("mariadb")
def test_a_read_only_server_or_a_foreign_engine_needs_a_lag(shop):
    shop.create("time", OLD)
    sql(shop.server.admin_url(), "SET GLOBAL read_only = 1")
    try:
        assert refused_without_a_lag(shop, "a replica") == [1]
    finally:
        sql(shop.server.admin_url(), "SET GLOBAL read_only = 0")
    sql(shop.url, "CREATE TABLE file (id INT NOT NULL) ENGINE = CSV SELECT 2 AS id")
    with pytest.raises(SourceError, match="file has the engine CSV"):
        shop.load("id", name="file", column="file.id")


@pytest.mark.servers("mariadb")
def test_a_server_whose_innodb_only_reads_is_a_replica(shop):
    """As an Aurora reader is, on which read_only is off."""
    shop.create("time", OLD)
    shop.server.settings["innodb_read_only"] = 1
    try:
        shop.server.restart()
        assert refused_without_a_lag(shop, "a replica") == [1]
    finally:
        del shop.server.settings["innodb_read_only"]
        shop.server.restart()


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize(
    "id", ["int GENERATED ALWAYS AS IDENTITY (CACHE 20)", "int DEFAULT nextval('cached')"]
)
def test_a_cached_sequence_needs_a_lag_even_behind_a_view(shop, id):
    sql(shop.url, "CREATE SEQUENCE cached CACHE 20")
    sql(shop.url, f"CREATE TABLE base (key {id}, at timestamptz)")
    sql(shop.url, "CREATE VIEW events AS SELECT key AS id, at FROM base")
    sql(shop.url, "INSERT INTO base (at) VALUES ('2024-01-01')")
    with pytest.raises(SourceError, match="is cached"):
        shop.load("id", name="base", column="base.key")
    assert refused_without_a_lag(shop, "is cached", "id") == [1]
    assert shop.load(name="by time", lag=None) == [1]


@pytest.mark.servers("postgresql")
def test_a_copy_needs_a_lag_even_behind_a_view(shop):
    sql(shop.url, "CREATE MATERIALIZED VIEW copy AS SELECT 1 AS id")
    sql(shop.url, "CREATE VIEW events AS SELECT id FROM copy")
    assert refused_without_a_lag(shop, "copy is a replica or a copy", "id") == [1]


@pytest.mark.servers("postgresql")
def test_a_cached_sequence_of_a_child_table_needs_a_lag(shop):
    shop.create("time", OLD)
    sql(shop.url, "CREATE SEQUENCE cached CACHE 20")
    sql(shop.url, "CREATE TABLE child (id bigint DEFAULT nextval('cached')) INHERITS (events)")
    assert refused_without_a_lag(shop, "cached is cached", "id") == [1]


@pytest.mark.servers("postgresql")
def test_a_subscribed_table_needs_a_lag(shop):
    shop.create("time", OLD)
    admin = shop.connect(shop.server.admin_url(shop.url), isolation_level="AUTOCOMMIT")
    own = sa.make_url(shop.server.admin_url(shop.url))
    to = f"host={own.host} port={own.port} user={own.username} dbname={own.database}"
    admin.execute(sa.text("CREATE PUBLICATION feed FOR TABLE events"))
    admin.execute(
        sa.text(
            f"CREATE SUBSCRIPTION copy CONNECTION '{to} password={own.password}' PUBLICATION feed"
            " WITH (enabled = false, create_slot = false, slot_name = NONE)"
        )
    )
    try:
        assert refused_without_a_lag(shop, "events is a replica") == [1]
    finally:
        admin.execute(sa.text("DROP SUBSCRIPTION copy"))


@pytest.mark.servers("mariadb")
def test_a_server_that_applies_anothers_changes_needs_a_lag(shop):
    shop.create("time", OLD)
    run = shop.connect(shop.server.admin_url(), isolation_level="AUTOCOMMIT").exec_driver_sql
    run(f"CHANGE MASTER TO master_host = '127.0.0.1', master_port = {shop.server.port}")
    run("START SLAVE SQL_THREAD")
    try:
        assert refused_without_a_lag(shop, "a replica") == [1]
    finally:
        run("STOP SLAVE")
        run("RESET SLAVE ALL")


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self.primary, self.bin = primary, primary.bin

    def _install(self):
        copy = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self._run(self.bin / "pg_basebackup", f"--dbname={self.primary.admin_url()}", *copy)

    def _prepare(self):
        pass


@pytest.mark.servers("postgresql")
def test_a_replica_needs_a_lag(shop):
    shop.create("time", OLD)
    with Standby(shop.server) as standby:
        url = sa.make_url(shop.db).set(port=standby.port)
        assert refused_without_a_lag(shop, "it is a replica", db=url) == [1]


@pytest.mark.servers("sqlite")
def test_a_read_only_file_needs_a_lag_by_time_and_none_by_id(shop, tmp_path):
    shop.create("time", OLD)
    path = shutil.copy(sa.make_url(shop.url).database, tmp_path)
    db = f"sqlite:///file:{path}?mode=ro&uri=true"
    assert refused_without_a_lag(shop, "only who may write", db=db) == [1]
    assert shop.load("id", name="ids", db=db) == [1]


@pytest.mark.servers("duckdb")
@by_time_and_id
def test_any_other_server_needs_a_lag(shop, target_url, by):
    sql(target_url, "CREATE TABLE events AS SELECT 1 AS id, TIMESTAMP '2024-01-01' AS \"at\"")
    assert refused_without_a_lag(shop, "on duckdb", by, db=target_url) == [1]

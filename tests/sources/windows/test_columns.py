"""The ways to name a column, and what it costs to consult one."""

import sqlite3
from datetime import datetime

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from etlmanage import SourceError, UsageError, job_instance
from tests.support import engine, sql
from tests.support.shop import EVENTS, IDS

pytest_plugins = ["tests.support.shop_fixtures"]
pytestmark = pytest.mark.each_server

ROWS = {1: "2024-01-01 23:00:00", 2: "2024-01-02 00:00:00"}
TWO_DAYS = {"size": "1d", "end": "2024-01-03"}
SAME_EVENT = sa.text("e.id = o.event")


class Base(orm.DeclarativeBase):
    pass


class Event(Base):
    __tablename__ = "events"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    happened: orm.Mapped[datetime] = orm.mapped_column("at")


def test_a_name_may_be_typed_in_any_case_and_stays_the_same_source(shop):
    shop.create("naive", ROWS)
    assert shop.load(column=" EVENTS.At", end="2024-01-02") == [1]
    assert shop.load(column='"events"."at"', where="AT") == [2]
    schemas = {"sqlite": "main", "postgresql": "public"}
    schema = schemas.get(shop.kind, sa.make_url(shop.url).database)
    assert shop.load("id", name="ids", column=f"{schema}.events.id".upper()) == [1, 2]


@pytest.mark.servers("postgresql", "mariadb")
def test_a_name_in_lower_case_finds_a_table_in_mixed_case(shop):
    orders = sa.Table("Order", sa.MetaData(), sa.Column("LineNo", sa.Integer))
    orders.create(engine(shop.url))
    sql(shop.url, orders.insert().values(LineNo=7))
    with job_instance("load") as job, next(iter(shop.plan(job, "id", column="order.lineno"))) as w:
        assert w.source.execute(orders.select().where(w.where())).all() == [(7,)]


def test_a_mistyped_name_is_an_error_and_can_be_corrected(shop):
    shop.create("naive", ROWS)
    with pytest.raises(SourceError, match=r"no table called 'evnts'\. Did you mean 'events'"):
        shop.load(column="evnts.at")
    with pytest.raises(SourceError, match="no column of events called 'Created'"):
        shop.load(column="events.Created")
    with pytest.raises(sa.exc.DBAPIError, match="Created"):
        shop.load(where="Created")
    assert shop.load() == [1, 2]


def test_a_name_means_its_own_table_in_a_join(shop):
    shop.create("naive", ROWS)
    sql(shop.url, "CREATE TABLE owner (id INTEGER, event INTEGER)")
    sql(shop.url, "INSERT INTO owner VALUES (2, 1), (1, 2)")
    owner = sa.table("owner", sa.column("id"), sa.column("event"))
    reflected = sa.Table("events", sa.MetaData(), autoload_with=engine(shop.url))
    tables = [EVENTS, reflected, reflected.alias(), EVENTS.alias("e"), EVENTS.select().subquery()]
    queries = [sa.select(t.c.id).join_from(t, owner, t.c.id == owner.c.event) for t in tables]
    queries += [sa.select(table.c.id) for table in tables]
    queries += [
        sa.select(Event.id).join(owner, Event.id == owner.c.event),
        sa.select(sa.text("events.id")).select_from(sa.text("events JOIN owner ON event = 1")),
        sa.select(sa.text("event")).select_from(sa.text("owner o, events e")).where(SAME_EVENT),
        sa.select(sa.text("id")).select_from(sa.text("events e")),
        sa.select(sa.text("id")).select_from(sa.text("(SELECT e.id FROM owner, events e) AS x")),
    ]
    if shop.kind != "mariadb":  # where SQLAlchemy would add FROM DUAL
        queries.append(sa.select(sa.text("e.id FROM owner JOIN events AS e ON e.id = owner.event")))
    with job_instance("load") as job, next(iter(shop.plan(job, "id", size=2))) as window:
        for query in queries:
            assert set(window.source.scalars(query.where(window.where()))) == {1}, str(query)
        assert window.source.scalars(queries[0].where(window.where("owner.id"))).all() == [2]
        assert window.source.scalars(queries[3].where(window.where("e.id"))).all() == [1]


def test_a_quoted_name_may_hold_a_dot(shop):
    table = sa.Table("shop.events", sa.MetaData(), sa.Column('line."no"', sa.Integer))
    table.create(engine(shop.url))
    sql(shop.url, table.insert().values([(7,)]))
    for column in ('"shop.events"."line.""no"""', '`shop.events` . `line."no"`'):
        with job_instance(column) as job, next(iter(shop.plan(job, "id", column=column))) as w:
            assert w.source.execute(table.select().where(w.where())).all() == [(7,)]
            assert w.source.execute(table.select().where(w.where('`line."no"`'))).all() == [(7,)]


def test_an_expression_over_two_tables_is_refused_and_a_view_works(shop):
    shop.create("naive", ROWS)
    other = EVENTS.alias("other")
    with pytest.raises(UsageError, match=r"several tables.*view"):
        shop.load(column=sa.func.coalesce(EVENTS.c.at, other.c.at))
    both = "SELECT a.id, coalesce(a.at, b.at) AS at FROM events a JOIN events b ON a.id = b.id"
    sql(shop.url, f"CREATE VIEW joined AS {both}")
    assert shop.load(column=sa.table("joined", sa.column("at")).c.at, bare=True) == [1, 2]


@pytest.mark.parametrize("consulted", [True, False])
def test_an_orm_attribute_is_a_column(shop, consulted):
    shop.create("naive", ROWS)
    found, options = [], {} if consulted else {"db": None}
    with job_instance("load") as job:
        for window in shop.plan(job, column=Event.happened, **TWO_DAYS, **options):
            with window, orm.Session(window.source if consulted else engine(shop.url)) as session:
                [event] = session.scalars(sa.select(Event).where(window.where()))
                assert window.start <= event.happened < window.end
                found.append(event.id)
    assert found == [1, 2]


@pytest.mark.parametrize("by", ["time", "id"])
def test_a_condition_can_be_negated_and_rendered_as_plain_sql(shop, by):
    shop.create("naive", ROWS)
    with job_instance("load") as job:
        with next(iter(shop.plan(job, by, size="1d" if by == "time" else 2))) as window:
            query = IDS.where(~window.where())
            text = query.compile(window.source, compile_kwargs={"literal_binds": True})
            assert window.source.exec_driver_sql(str(text)).all() == [(2,)]


@pytest.mark.servers("sqlite", "duckdb")
def test_where_also_selects_from_the_target(shop, target_url):
    sql(target_url, "CREATE TABLE copy (id INTEGER, seen TIMESTAMP)")
    sql(target_url, f"INSERT INTO copy VALUES {', '.join(map(str, ROWS.items()))}")
    shop.create("naive")
    with job_instance("load", target=target_url) as job:
        with next(iter(shop.plan(job, **TWO_DAYS))) as window:
            query = sa.select(sa.text("id FROM copy")).where(window.where("seen"))
            assert window.connection.execute(query).all() == [(1,)]


def test_a_window_without_db_or_column_says_what_is_missing(ledger):
    with job_instance("load") as job:
        with next(iter(job.offset_windows("ids", start=0, end=1))) as window:
            with pytest.raises(UsageError, match="needs a column"):
                window.where()
            with pytest.raises(UsageError, match="Pass db="):
                _ = window.source


IN_A_POOL = """
    import multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor
    import sqlalchemy as sa
    from sqlalchemy import orm
    from etlmanage import job_instance

    at = sa.Column("at", sa.DateTime, default=lambda: None)  # which cannot be pickled
    id = sa.Column("id", sa.Integer, primary_key=True)
    events = sa.Table("events", sa.MetaData(), id, at)

    class Event(orm.declarative_base()):
        __table__ = events

    def read(window):
        return window.source.scalars(sa.select(events.c.id).where(window.where())).all()

    def read_joined(window):
        other = sa.select(sa.literal_column("0").label("id")).subquery()
        joined = sa.select(events.c.id).join(other, other.c.id < events.c.id)
        return window.source.scalars(joined.where(window.where())).all()

    if __name__ == "__main__":
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        days = dict(start="2024-01-01", end="2024-01-03", size="1d", timezone="UTC", db=sys.argv[1])
        with job_instance("load") as job, pool:
            for n, column in enumerate(["events.AT", at, sa.func.coalesce(Event.at, at)]):
                plan = job.time_windows(f"t{n}", column=column, **days)
                print(job.map(read, plan, executor=pool))
            ids = job.offset_windows("ids", start=1, size=1, db=sys.argv[1], column=Event.id)
            print(job.map(read, ids, executor=pool))
            ids = job.offset_windows("named", start=1, size=1, db=sys.argv[1], column="events.id")
            print(job.map(read_joined, ids, executor=pool))
            days.update(start="1970-01-01 00:00:01", end="1970-01-01 00:00:03", size="1s")
            plan = job.time_windows("Unix", column=Event.id, unit="s", **days)
            print(job.map(read, plan, executor=pool))
"""


def test_windows_work_in_a_process_pool_whatever_the_hosts_zone(shop, script):
    shop.create("naive", ROWS)
    run = script.run(IN_A_POOL, shop.db, env={"TZ": "Pacific/Kiritimati"})
    assert run.lines == ["[[1], [2]]"] * 6


MANY = 50_000
FILL = {
    "sqlite": f"WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {MANY})"
    " SELECT n, datetime('2020-01-01', n || ' hours') FROM s",
    "postgresql": "SELECT n, timestamp '2020-01-01' + n * interval '1 hour'"
    f" FROM generate_series(1, {MANY}) n",
    "mariadb": f"SELECT seq, TIMESTAMP '2020-01-01 00:00:00' + INTERVAL seq HOUR"
    f" FROM seq_1_to_{MANY}",
}


def metered(shop):
    """An engine, and a list that gets the work of each statement on `events`, by the server."""
    source, work = engine(shop.db, poolclass=sa.QueuePool), []
    counter = {
        "postgresql": "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class"
        " WHERE relname LIKE 'events%'",
        "mariadb": "SELECT SUM(variable_value) FROM information_schema.session_status"
        " WHERE variable_name LIKE 'HANDLER_READ%'",
    }.get(shop.kind)

    def count(sign, connection):
        with connection.connection.cursor() as cursor:
            cursor.execute(counter)
            work.append(sign * cursor.fetchone()[0])

    def watch(driver, _):
        assert isinstance(driver, sqlite3.Connection)
        driver.set_progress_handler(lambda: work.append(1), 3)  # a scan takes 3 steps for each row

    if counter:
        sa.event.listen(source, "before_cursor_execute", lambda c, *_: count(-1, c))
        sa.event.listen(source, "after_cursor_execute", lambda c, *_: count(1, c))
    else:
        sa.event.listen(source, "connect", watch)
    return source, work


def test_consulting_and_selecting_cost_index_probes_and_no_scan(shop):
    shop.create("naive")
    sql(shop.url, f"INSERT INTO events {FILL[shop.kind]}")
    source, work = metered(shop)
    assert len(shop.load(db=source, end="2024-01-02")) == 24
    assert len(shop.load("id", name="ids", db=source, start=MANY - 19, size=10)) == 20
    assert 44 <= sum(work) < MANY / 10

    work.clear()
    assert shop.load(db=source, end="2024-01-02") == []
    last = {"start": "1970-01-01 13:53", "end": "1970-01-02"}  # 49,980 s
    assert len(shop.load(name="Unix", db=source, column="events.id", unit="s", **last)) == 21
    assert sum(work) < MANY / 10

    work.clear()
    with source.connect() as connection:  # the meter does see a scan
        connection.execute(sa.text("SELECT max(id + 0) FROM events")).all()
    assert sum(work) >= MANY
    source.dispose()

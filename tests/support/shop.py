"""A source table, `events (id, at)`, and a job that reads it by windows."""

from datetime import datetime, timezone

import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from tests.support.databases import engine, sql
from tests.support.waiting import wait_until

UTC = timezone.utc
EVENTS = sa.table("events", sa.column("id"), sa.column("at"))
IDS = sa.select(EVENTS.c.id).order_by(EVENTS.c.id)
TYPES = {
    "sqlite": {"time": "DATETIME", "naive": "DATETIME", "seconds": "DATETIME"},
    "postgresql": {"time": "timestamptz", "naive": "timestamp", "seconds": "timestamp(0)"},
    "mariadb": {"time": "TIMESTAMP(6) NULL", "naive": "DATETIME(6)", "seconds": "DATETIME"},
}
NOW = {
    "sqlite": "strftime('%Y-%m-%d %H:%M:%f', 'now')",
    "postgresql": "now()",
    "mariadb": "NOW(6)",
}


class Shop:
    """`db` is what the job is given: on PostgreSQL, a role that has only SELECT."""

    def __init__(self, server, url, closing):
        self.server, self.url, self._closing = server, url, closing
        self.kind = "postgresql" if server.name == "pgbouncer" else server.name
        self.db = server.new_role(url) if self.kind == "postgresql" else url
        self.bounds = []

    def create(self, type="time", rows=()):
        type = TYPES[self.kind].get(type, type)
        sql(self.url, f"CREATE TABLE events (id BIGINT PRIMARY KEY, at {type})")
        sql(self.url, "CREATE INDEX events_at ON events (at)")
        self.add(rows)

    def add(self, rows):
        """Commit `{id: text of its time}`."""
        if rows:
            with engine(self.url).begin() as connection:
                values = ((id, "NULL" if at is None else f"'{at}'") for id, at in rows.items())
                listed = ", ".join(f"({id}, {at})" for id, at in values)
                connection.exec_driver_sql(f"INSERT INTO events VALUES {listed}")

    def connect(self, url=None, **options):
        """A connection that is closed after the test."""
        return self._closing.enter_context(engine(url or self.url, **options).connect())

    def begin(self, id, connection=None):
        """Insert a row that the server stamps, and leave its transaction open."""
        connection = connection or self.connect()
        connection.execute(sa.text(f"INSERT INTO events VALUES ({id}, {NOW[self.kind]})"))
        return connection

    def insert(self, id):
        with engine(self.url).begin() as connection:
            self.begin(id, connection)

    def plan(self, job, by="time", name="events", **options):
        """By time without a lag of its own, so that only the horizon protects a late row."""
        if by == "id":
            defaults = {"start": 0, "db": self.db, "column": "events.id"}
            return job.offset_windows(name, **defaults | options)
        defaults = {"start": "2024-01-01", "db": self.db, "column": "events.at"}
        return job.time_windows(name, **defaults | {"lag": 0, "timezone": "UTC"} | options)

    def windows(self, by="time", *, where=None, bare=False, **options):
        """Run the job once. Returns the ids in each window, and leaves its bounds in `bounds`.

        With `bare` the query names no table, for a `column` that brings its own.
        """
        found, self.bounds = [], []
        ids = sa.select(sa.column("id")).order_by("id") if bare else IDS
        with job_instance("load", upserts="lookback" in options) as job:
            for window in self.plan(job, by, **options):
                with window:
                    query = ids.where(window.where(where))
                    has_db = options.get("db", True)
                    rows = window.source.execute(query) if has_db else sql(self.url, query)
                    found.append([id for (id,) in rows])
                    self.bounds.append((window.start, window.end))
        return found

    def load(self, by="time", **options):
        return [id for window in self.windows(by, **options) for id in window]

    def load_until_found(self, **options):
        """For a row of the second that is under way, which only a later run loads."""
        return wait_until(lambda: self.load(**options), interval=0.2)


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def mark():
    return ControlDb().mark("load", source="events")

"""Copying one column from a source to a target, for tests of values."""

from dataclasses import dataclass

import sqlalchemy as sa

from etlmanage import job_instance
from tests.support.databases import engine


def directly(window, **options):
    window.write("t", window.read(), **options)


def in_chunks(window, **options):
    for chunk in window.chunks(window.read(), size=1000):
        window.write("t", chunk, **options)


def as_new_dicts(window, **options):
    window.write("t", [{**row} for row in window.read()], **options)


def execute(url, *statements):
    """Returns the last one's first column. The statements have no parameters."""
    database = engine(url, poolclass=sa.NullPool)
    with database.begin() as db:
        for statement in statements:
            result = db.exec_driver_sql(statement, execution_options={"no_parameters": True})
        return result.scalars().all() if result.returns_rows else None


def with_settings(url, driver="psycopg", **settings):
    """The URL of that PostgreSQL database, for sessions with these settings."""
    options = " ".join(f"-c{name}={value}" for name, value in settings.items())
    made = sa.make_url(url).set(drivername=f"postgresql+{driver}")
    return made.update_query_dict({"options": options}).render_as_string(hide_password=False)


@dataclass
class Column:
    """`s (id, v)` in the source, and `t (id, v)` in the target."""

    source: str
    target: str
    runs: int = 0

    def make(self, kind, *literals, into=None):
        rows = ", ".join(f"({id}, {literal})" for id, literal in enumerate(literals, 1))
        made = f"CREATE TABLE s (id INT PRIMARY KEY, v {kind})"
        execute(self.source, "DROP TABLE IF EXISTS s", made, f"INSERT INTO s VALUES {rows}")
        made = f"CREATE TABLE t (id INT, v {into or kind}, increment_id BIGINT)"
        execute(self.target, "DROP TABLE IF EXISTS t", made)
        return self

    def copy(self, body=directly, *, source=None, target=None, **options):
        """Returns the target's own text of the values."""
        self.runs += 1
        with job_instance(f"copy {self.runs}", target=target or self.target, tables=["t"]) as job:
            tracked = {"db": source or self.source, "column": "s.id", "recount": False}
            for window in job.offset_windows(f"s{self.runs}", start=0, lag=0, **tracked):
                with window:
                    body(window, **options)
        texts = execute(self.target, "SELECT CAST(v AS TEXT) FROM t ORDER BY id")
        execute(self.target, "DELETE FROM t")
        return texts

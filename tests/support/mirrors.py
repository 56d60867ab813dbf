"""A source and a target for a mirror, with a consumer that sums. Nothing here needs pytest."""

from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from tests.support.databases import engine

SERVERS = ("sqlite", "postgresql", "mariadb", "duckdb")
OWN = ("increment_id", "row_hash")


def run(url, *statements):
    """Run and commit statements as they are written, and return the last one's rows."""
    with engine(url).begin() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(
                statement, execution_options={"no_parameters": True}
            )
        return [tuple(row) for row in result] if result.returns_rows else []


def columns(url, table):
    with engine(url).connect() as connection:
        return list(connection.exec_driver_sql(f"SELECT * FROM {table} WHERE 1 = 0").keys())


def key(url, table):
    if url.startswith("duckdb"):
        described = run(url, f"DESCRIBE {table}")
        return [name for name, _, _, in_key, *_ in described if in_key == "PRI"]
    return sa.inspect(engine(url)).get_pk_constraint(table)["constrained_columns"]


def tables(url):
    """The names of the tables, without etlmanage's own."""
    names = sa.inspect(engine(url)).get_table_names()
    return sorted(name for name in names if not name.startswith("etl_"))


def series(count, start=1):
    """SQL that any server takes for a table `n` with the numbers `i`, up to 100,000 of them."""
    digits = " UNION ALL ".join(f"SELECT {digit} AS d" for digit in range(10))
    places = range(len(str(count - 1)))
    number = " + ".join(f"d{place}.d * {10**place}" for place in places)
    joined = ", ".join(f"({digits}) d{place}" for place in places)
    return f"(SELECT {start} + {number} AS i FROM {joined} WHERE {number} < {count}) n"


@dataclass
class Pair:
    source: str
    target: str

    def change(self, *statements):
        return run(self.source, *statements)

    def in_target(self, *statements):
        return run(self.target, *statements)

    def with_orders(self, count=3):
        """The table `orders (id, v, note)`, where `v` equals `id`."""
        self.change(
            "CREATE TABLE orders (id INTEGER PRIMARY KEY, v INTEGER, note VARCHAR(20))",
            f"INSERT INTO orders SELECT i, i, 'new' FROM {series(count)}",
        )
        return self

    def mirror(self, tables=None, *, job=None, **options):
        """Run the job `shop`. `job` has further options for it."""
        with job_instance(**{"name": "shop", "target": self.target, **(job or {})}) as running:
            return running.mirror(self.source, tables, **options)

    def moved(self, *args, **options):
        """Run it, and return by table the rows that were inserted and deleted."""
        results = self.mirror(*args, **options)
        return {name: (result.inserted, result.deleted) for name, result in results.items()}

    def assert_equal(self, table="orders", query=None):
        """The copy has the source's rows, each as often. For values that drivers give alike."""
        names = ", ".join(columns(self.source, f"({query}) q" if query else table))
        expected = self.change(query or f"SELECT {names} FROM {table}")
        assert Counter(self.in_target(f"SELECT {names} FROM {table}")) == Counter(expected)

    def total(self, table="orders", job="shop"):
        """Run a consumer that keeps one `sum(v)` for each increment, and return their total."""
        self.in_target("CREATE TABLE IF NOT EXISTS sums (total BIGINT, increment_id BIGINT)")
        with job_instance("sum", target=self.target, tables=["sums"]) as running:
            for taken in running.upstream(job, source=table):
                with taken:
                    query = f"SELECT sum(v) AS total FROM {table} WHERE increment_id = {taken.key}"
                    taken.write("sums", taken.connection.execute(sa.text(query)).all())
        return int(self.in_target("SELECT coalesce(sum(total), 0) FROM sums")[0][0])


def problems():
    return [problem.kind for problem in ControlDb().check()]


def increments(job="shop"):
    return list(ControlDb().increments(job))

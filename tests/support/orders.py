"""A shop's orders and their copy, for tests of findings, which name this in `pytest_plugins`."""

import os
from dataclasses import dataclass, replace

import pytest

from etlmanage import ControlDb, job_instance
from tests.support.databases import sql


@dataclass(frozen=True)
class Orders:
    """`orders (id, n)` is tracked by `n`, in windows of ten, into `copy`."""

    source: str
    target: str

    def at(self, **places):
        return replace(self, **places)

    def add(self, *numbers, first_id=None):
        ids = numbers if first_id is None else range(first_id, first_id + len(numbers))
        rows = ", ".join(f"({id}, {n})" for id, n in zip(ids, numbers, strict=True))
        sql(self.source, f"INSERT INTO orders VALUES {rows}")

    def load(self, name="orders", source="orders", *, plan=None, body=None, **options):
        """Returns the start of each window that was handed out."""
        handed, declared = [], {} if "keys" in options else {"tables": ["copy"]}
        tracked = {"db": self.source, "column": "orders.n", "start": 0, "size": 10, "lag": 0}
        with job_instance(name, target=self.target, **declared | options) as job:
            for window in job.offset_windows(source, **tracked | (plan or {})):
                with window:
                    handed.append(window.start)
                    body(window) if body else window.write("copy", window.read())
        return handed

    def copied(self, table="copy"):
        return sorted(n for (n,) in sql(self.target, f"SELECT n FROM {table}"))


def create_source(url):
    sql(url, "CREATE TABLE orders (id INT NOT NULL PRIMARY KEY, n INT)")
    sql(url, "CREATE INDEX by_n ON orders (n)")
    return url


def create_copy(url, name="copy", *, key="", is_indexed=True):
    sql(url, f"CREATE TABLE {name} (id INT {key}, n INT, increment_id BIGINT)")
    if is_indexed:
        sql(url, f"CREATE INDEX {name}_by_increment ON {name} (increment_id)")


def by_hand(window, table="copy"):
    rows = "".join(f"({row.id}, {row.n}, {window.id})," for row in window.read()).rstrip(",")
    if rows:
        window.connection.exec_driver_sql(f"INSERT INTO {table} VALUES {rows}")


def kinds():
    """Of the open findings, which `check` must report too."""
    found = [kind for (kind,) in sql(os.environ["ETLMANAGE_URL"], "SELECT kind FROM etl_findings")]
    assert set(found) <= {one.kind for one in ControlDb().check()}
    return found


@pytest.fixture
def orders(control_url, target_url, new_database):
    """With 1, 11 and 21 in the source."""
    create_copy(target_url)
    made = Orders(create_source(new_database()), target_url)
    made.add(1, 11, 21)
    return made

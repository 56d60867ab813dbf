from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from etlmanage import job_instance
from etlmanage.db import Role, open_database
from etlmanage.targets.sql.own.tables import OwnTable
from etlmanage.targets.table_names import TableName
from tests.support import sql


@dataclass
class Shop:
    """Copies `s (id, n, price)` by `n`, in windows of ten, into a target that has no table."""

    source: str
    target: str

    def change(self, *statements):
        for statement in statements:
            sql(self.source, statement)

    def add(self, *numbers, **values):
        for n in numbers:
            row = {"id": n, "n": n, "price": 1.25, **values}
            listed = ", ".join(map(str, row.values()))
            self.change(f"INSERT INTO s ({', '.join(row)}) VALUES ({listed})")

    def widen(self):
        """Give `id` and `price` wider types, and add `note`."""
        self.change(
            "CREATE TABLE wider (id BIGINT PRIMARY KEY, n INT, price NUMERIC(12, 4), note TEXT)",
            "INSERT INTO wider (id, n, price) SELECT id, n, price FROM s",
            "DROP TABLE s",
            "ALTER TABLE wider RENAME TO s",
        )

    def load(self, body=None, *, table="t", name="copy", plan=None, **options):
        declared = {} if "keys" in options else {"tables": [table]}
        tracked = {"db": self.source, "column": "s.n", "start": 0, "size": 10, "lag": 0}
        with job_instance(name, **{"target": self.target, **declared, **options}) as job:
            for window in job.offset_windows("s", **tracked | (plan or {})):
                with window:
                    if body:
                        body(window)
                    else:
                        window.write(table, window.read())

    def copy_nothing(self, window):
        """A plain copy of a window whose rows have gone since it was cut."""
        self.change("DELETE FROM s")
        window.write("t", window.read())

    def rows(self, column="n", table="t"):
        return [value for (value,) in sql(self.target, f"SELECT {column} FROM {table} ORDER BY n")]

    def prices(self):
        return list(map(float, self.rows("price")))

    def fields(self, table="t"):
        with open_database(self.target, Role.TARGET).connection() as connection:
            return OwnTable(connection, TableName.parse(table), "").definition.fields

    def key(self, table="t"):
        return [name for name, field in self.fields(table).items() if field.is_key]

    def is_indexed(self):
        database = open_database(self.target, Role.TARGET)
        with database.connection() as connection:
            indexes = database.server.indexes(connection, sa.table("t"))
        return indexes is None or (["increment_id"], False) in indexes


@pytest.fixture
def shop(control_url, new_database, target_url):
    made = Shop(new_database(), target_url)
    made.change("CREATE TABLE s (id INT PRIMARY KEY, n INT, price NUMERIC(8, 2))")
    made.add(1, 11)
    return made

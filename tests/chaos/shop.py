"""The mirrors' source: tables in SQLite whose rows and columns change while they are read."""

import sqlite3
from contextlib import closing, contextmanager

from tests.chaos.journal import now

ROWS = 18
"""In a new table."""
NUMBERS = 1000
"""How many values of `n` each table has to itself."""


class Shop:
    """Each change is one transaction, in one of the two newest tables."""

    def __init__(self, path, chance):
        self._path = path
        self.url = f"sqlite:///{path}"
        self._random = chance
        self.tables = []
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")

    def add_table(self):
        first = len(self.tables) * NUMBERS
        table = f"shop{len(self.tables)}"
        with self._transaction() as connection:
            connection.execute(
                f"CREATE TABLE {table} (n INT, stamp INT, note INT, PRIMARY KEY (n))"
            )
            rows = [(n, now(), n) for n in range(first, first + ROWS)]
            connection.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)
        self.tables.append(table)

    def change_rows(self):
        """Update two rows, delete one and insert one."""
        table = self._recent_table()
        with self._transaction() as connection:
            numbers = [n for (n,) in connection.execute(f"SELECT n FROM {table}")]
            gone, *updated = self._random.sample(numbers, 3)
            connection.execute(f"DELETE FROM {table} WHERE n = ?", [gone])
            connection.execute(f"UPDATE {table} SET stamp = ? WHERE n IN (?, ?)", [now(), *updated])
            new = (max(numbers) + 1, now())
            connection.execute(f"INSERT INTO {table} (n, stamp) VALUES (?, ?)", new)

    def change_columns(self):
        """Add a column, or change a type or the key: to another one, or back. Says which."""
        table = self._recent_table()
        how = self._random.choice(["column", "type", "key"])
        with self._transaction() as connection:
            described = "SELECT name, type, pk FROM pragma_table_info(?)"
            columns = connection.execute(described, [table]).fetchall()
            types = {name: kind for name, kind, _ in columns}
            key = [name for name, _, place in columns if place]
            values = list(types)
            if how == "column":
                types[f"more{len(types)}"] = "INT"
                values.append("nullif(n % 3, 0)")
            elif how == "type":
                types["note"] = "TEXT" if types["note"] == "INT" else "INT"
            else:
                key = ["n", "stamp"] if key == ["n"] else ["n"]
            body = ", ".join(f"{name} {kind}" for name, kind in types.items())
            connection.execute(f"CREATE TABLE new ({body}, PRIMARY KEY ({', '.join(key)}))")
            connection.execute(f"INSERT INTO new SELECT {', '.join(values)} FROM {table}")
            connection.execute(f"DROP TABLE {table}")
            connection.execute(f"ALTER TABLE new RENAME TO {table}")
        return how

    def _recent_table(self):
        return self._random.choice(self.tables[-2:])

    @contextmanager
    def _transaction(self):
        with closing(sqlite3.connect(self._path, timeout=30)) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

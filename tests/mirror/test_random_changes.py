"""Random changes of rows and columns, on each pair of servers. The copy and its sums must follow.

The seeds are fixed. --exhaustive runs many more histories.
"""

import itertools
import os
from collections import Counter
from contextlib import suppress
from decimal import Decimal

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from etlmanage.db import close_all
from tests.conftest import _controls
from tests.support import cli
from tests.support.mirrors import OWN, SERVERS, Pair, columns, increments, key, problems, run

NUMBERS = {
    "SMALLINT": ["1", "0", "-7"],
    "BIGINT": ["1", "0", "-7", "5000000000"],
    "DECIMAL(5,2)": ["1", "0", "0.25"],
    "DECIMAL(14,4)": ["1", "0.25", "0.0625", "5000000000"],
    "DOUBLE PRECISION": ["1", "0", "0.25", "1e-20"],
}
TYPES = {
    **NUMBERS,
    "VARCHAR(2)": ["1", "", "a", "A", "a "],
    "VARCHAR(10)": ["1", "a", "0.25", "1,1", "2025-01-02"],
    "DATE": ["2025-01-02", "1969-12-31"],
}
"""Their values overlap, so that a row may look the same after its type has changed."""
SUMMED = ["SMALLINT", "BIGINT"]
NAMES = ["a", "b", "c", "d"]
PAIRS = list(itertools.product(SERVERS, SERVERS))


def meaning(value, sql):
    if value is None or sql.startswith("VARCHAR"):
        return value
    return Decimal(str(value)) if sql in NUMBERS else str(value)


def is_mariadb(url):
    return url.startswith(("mysql", "mariadb"))


class Mirroring(RuleBasedStateMachine):
    """The rules change `types`, `key` and `rows`. Before a run, the source is made of those."""

    def __init__(self, pair):
        super().__init__()
        self.pair = pair
        self.types = {"v": "SMALLINT"}
        self.key = []
        self.rows = []
        self.definition = None
        """That of the source's table."""
        self.mirrored = None
        """The `state` at the last run."""

    def state(self):
        return repr((self.types, self.key, self.rows))

    def pick(self, choices):
        return self.data.draw(st.sampled_from(list(choices)))

    def value_for(self, name):
        return self.pick([*TYPES[self.types[name]], None])

    def some_rows(self):
        return [row for row in self.rows if self.data.draw(st.booleans())]

    def free_names(self):
        return [name for name in NAMES if name not in self.types]

    def loose_names(self):
        return [name for name in self.types if name != "v"]

    @initialize(data=st.data())
    def begin(self, data):
        self.data = data
        self.add_column("VARCHAR(10)")
        self.insert(4)

    # Rows.

    @rule(count=st.integers(1, 4))
    def insert(self, count):
        self.rows += [{name: self.value_for(name) for name in self.types} for _ in range(count)]

    @rule()
    def insert_equal_rows(self):
        self.rows += map(dict, self.some_rows()[:3])

    @rule()
    def update(self):
        name = self.pick(self.types)
        for row in self.some_rows():
            row[name] = self.value_for(name)

    @precondition(lambda self: self.rows)
    @rule()
    def delete(self):
        for row in self.some_rows():
            self.rows.remove(row)

    # Columns.

    @precondition(free_names)
    @rule(sql=st.sampled_from(list(TYPES)))
    def add_column(self, sql):
        name = self.pick(self.free_names())
        self.types[name] = sql
        for row in self.rows:
            row[name] = self.value_for(name)

    @precondition(loose_names)
    @rule()
    def drop_column(self):
        name = self.pick(self.loose_names())
        for by_name in [self.types, *self.rows]:
            del by_name[name]
        self.key = [] if name in self.key else self.key

    @precondition(lambda self: self.loose_names() and self.free_names())
    @rule()
    def rename_column(self):
        old, new = self.pick(self.loose_names()), self.pick(self.free_names())
        for by_name in [self.types, *self.rows]:
            by_name[new] = by_name.pop(old)
        self.key = [new if name == old else name for name in self.key]

    @rule()
    def retype_column(self):
        name = self.pick(self.types)
        self.types[name] = sql = self.pick(SUMMED if name == "v" else TYPES)
        for row in self.rows:
            if row[name] not in [*TYPES[sql], None]:
                row[name] = self.value_for(name)

    @rule()
    def change_key(self):
        self.key = self.data.draw(st.lists(st.sampled_from(list(self.types)), unique=True))

    # The copy.

    @precondition(lambda self: self.mirrored)
    @rule(
        sql=st.sampled_from(
            [
                "DELETE FROM orders WHERE v = 1",
                "DELETE FROM orders",
                "INSERT INTO orders (v) VALUES (99)",
                "INSERT INTO orders SELECT * FROM orders WHERE v <> 0",
                "UPDATE orders SET increment_id = NULL WHERE v = 1",
                "UPDATE orders SET row_hash = 5 WHERE v <> 1",
                "DROP TABLE orders",
            ]
        )
    )
    def tamper(self, sql):
        with suppress(sa.exc.DBAPIError):  # its key may forbid it
            self.pair.in_target(sql)
        self.mirror()

    @precondition(lambda self: self.mirrored)
    @rule()
    def edit_and_verify_and_replay(self):
        cli("verify", "shop")
        self.mirror()
        if self.rows and "v" not in self.key:
            self.pair.in_target("UPDATE orders SET v = 99")
            cli("verify", "shop")
            self.pair.mirror()
            assert "target_changed" in problems()
        assert cli("replay", "shop", "--all").exit_code == 0
        self.mirror()

    # Runs.

    @invariant()
    def may_run(self):
        jobs = self.pick(["none", "both", "mirror", "both"])
        if jobs != "none" and self.state() != self.mirrored:
            self.mirror()
        if jobs == "both":
            self.require_true_sum()

    @rule()
    def run_twice(self):
        self.mirror()
        made = len(increments())
        again = self.pair.mirror()["orders"]
        assert (again.inserted, again.deleted, list(again.ddl)) == (0, 0, [])
        assert len(increments()) == made

    def require_true_sum(self):
        assert self.pair.total() == sum(int(row["v"] or 0) for row in self.rows)

    def mirror(self):
        if self.state() != self.mirrored:
            self.make_source()
            self.mirrored = self.state()
        self.pair.mirror()
        assert self.values_in(self.pair.target) == self.values_in(self.pair.source)
        assert set(key(self.pair.target, "orders")) == self.key_of_copy()
        for name in set(columns(self.pair.target, "orders")) - {*self.types, *OWN}:
            assert self.pair.in_target(f"SELECT count({name}) FROM orders") == [(0,)]
        assert set(problems()) <= {"source_changed"}

    def key_of_copy(self):
        """MariaDB needs a length for a text in a key, which SQLite and DuckDB do not keep."""
        has_text = any(self.types[name].startswith("VARCHAR") for name in self.key)
        lacks_length = has_text and self.pair.source.startswith(("sqlite", "duckdb"))
        return set() if lacks_length and is_mariadb(self.pair.target) else set(self.key)

    def values_in(self, url):
        rows = run(url, f"SELECT {', '.join(self.types)} FROM orders")
        return Counter(tuple(map(meaning, row, self.types.values())) for row in rows)

    def make_source(self):
        if self.key:
            by_key = {tuple(row[name] for name in self.key): row for row in self.rows}
            self.rows = [row for values, row in by_key.items() if None not in values]
        parts = [f"{name} {sql}" for name, sql in self.types.items()]
        parts += [f"PRIMARY KEY ({', '.join(self.key)})"] if self.key else []
        definition = f"CREATE TABLE orders ({', '.join(parts)})"
        if is_mariadb(self.pair.source):
            definition += " COLLATE utf8mb4_nopad_bin"
        statements = ["DELETE FROM orders"]
        if definition != self.definition:
            statements = ["DROP TABLE IF EXISTS orders", definition]
            self.definition = definition
        for row in self.rows:
            literals = ("NULL" if text is None else f"'{text}'" for text in row.values())
            statements.append(
                f"INSERT INTO orders ({', '.join(row)}) VALUES ({', '.join(literals)})"
            )
        self.pair.change(*statements)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("source", "target"),
    [pytest.param(*pair, marks=() if pair[0] == pair[1] else pytest.mark.matrix) for pair in PAIRS],
)
def test_the_copy_and_its_sums_follow_any_history(
    database, sqlite, _databases_to_drop, source, target, pytestconfig
):
    @seed(PAIRS.index((source, target)))
    class OnThisPair(Mirroring):
        def __init__(self):
            close_all()
            controls = _controls(sqlite)
            _databases_to_drop.append((controls, control := controls.take()))
            os.environ["ETLMANAGE_URL"] = control
            super().__init__(Pair(database(source), database(target)))

    is_exhaustive = pytestconfig.getoption("exhaustive")
    limits = settings(
        max_examples=12 if is_exhaustive else 2,
        stateful_step_count=30 if is_exhaustive else 6,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        database=None,
        derandomize=False,
    )
    run_state_machine_as_test(OnThisPair, settings=limits)

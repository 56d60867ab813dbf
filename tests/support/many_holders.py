"""A keyed table whose every row comes from an increment of its own, made in bulk by SQL."""

import sqlalchemy as sa

from etlmanage import job_instance
from etlmanage.ledger import ids
from etlmanage.ledger.schema import tables
from etlmanage.targets.sql.receipts import receipt
from tests.support.databases import engine, sql

_SPACING = 2
"""Between the ids of increments, as when each run loads one."""


def job(control, target):
    return job_instance("copy", url=control, target=target, keys={"o": "id"})


def load(control, target, end, rows):
    """Each window before `end` that is still to do writes these."""
    with job(control, target) as instance:
        for window in instance.offset_windows("ids", start=0, end=end, size=1):
            with window:
                window.write("o", rows)


def fill(control, target, size):
    """Row n, from 0 to below `size`, is of the window that begins at n."""
    sql(target, "CREATE TABLE o (id INT PRIMARY KEY, v INT, increment_id BIGINT)")
    sql(target, "CREATE INDEX o_increment_id ON o (increment_id)")
    load(control, target, 1, [{"id": 0, "v": 0}])
    [(first,)] = sql(target, "SELECT increment_id FROM o")
    numbers = _numbers(size - 1)
    n = numbers.c.n
    id = first + n * _SPACING
    bounds = {"range_start": sa.cast(n, sa.String(20)), "range_end": sa.cast(n + 1, sa.String(20))}
    in_ledger = {"id": id, "epoch": id, "offset_start": n, "offset_end": n + 1}
    _copy(control, tables.increment, numbers, bounds | in_ledger | {"receipted_at": sa.null()})
    in_receipt = dict.fromkeys(("increment_id", "epoch", "finished_epoch"), id)
    _copy(target, receipt, numbers, bounds | in_receipt)
    rows = sa.table("o", *map(sa.column, ("id", "v", "increment_id")))
    _copy(target, rows, numbers, {"id": n, "increment_id": id})
    sql(control, tables.source.update().values(offset_frontier=size))
    with engine(control).begin() as connection:
        ids.raise_counter(connection, first + size * _SPACING)


def _numbers(last):
    """From 1 on."""
    numbers = sa.select(sa.literal(1, sa.BigInteger).label("n")).cte("numbers", recursive=True)
    return numbers.union_all(sa.select(numbers.c.n + 1).where(numbers.c.n < last))


def _copy(url, table, numbers, changed):
    """The table's only row, once for each number."""
    values = (changed.get(column.name, column) for column in table.c)
    rows = sa.select(*values).select_from(numbers.join(table, sa.true()))
    sql(url, table.insert().from_select(table.c.keys(), rows))

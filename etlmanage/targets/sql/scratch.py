"""Scratch tables: temporary tables in which rows or keys wait for a statement that uses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError
from etlmanage.model.encoding import digest
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.tables import literal_number

_NEEDS_BIGINT = 2**40
"""A column that is selected as this number gets a type that holds any count of rows."""


@contextmanager
def scratch_table(
    destination: Destination,
    columns: Sequence[str],
    *,
    number_columns: Sequence[str] = (),
    is_indexed: bool = False,
) -> Iterator[sa.TableClause]:
    """Make an empty scratch table with these of the destination's columns, and ones for numbers.

    With `is_indexed`, it is to be looked up by `columns`. After an error in the block it stays in
    use, and ends with the connection.
    """
    load = destination.load
    name = _free_name(destination, columns, number_columns)
    no_rows = _select_no_rows(destination, columns, number_columns, all_nullable=is_indexed)
    _create(destination, name, columns, no_rows, is_indexed=is_indexed)
    load.scratch_tables.append(name)
    yield destination.table_like(name, more_columns=number_columns)
    with load.unguarded() as connection:
        connection.exec_driver_sql(destination.inserter.end_scratch.format(name=name))
    load.scratch_tables.remove(name)


def _free_name(
    destination: Destination, columns: Sequence[str], number_columns: Sequence[str]
) -> str:
    """Name it after its shape, and after how many tables of that shape are in use."""
    fields = [repr(destination.inserter.fields[column]) for column in columns]
    shape = digest(str(destination.name), *number_columns, *fields)[:12]
    prefix = f"etl_{shape}"
    in_use = [name for name in destination.load.scratch_tables if name.startswith(prefix)]
    return f"{prefix}_{len(in_use)}"


def _select_no_rows(
    destination: Destination,
    columns: Sequence[str],
    number_columns: Sequence[str],
    *,
    all_nullable: bool,
) -> sa.Select[Any]:
    """Build the empty query from which the scratch table takes its columns and their types."""
    table = destination.table
    selected: list[Any] = [table.c[column] for column in columns]
    selected += [literal_number(_NEEDS_BIGINT).label(column) for column in number_columns]
    query = sa.select(*selected).where(sa.text("1 = 0"))
    if all_nullable:  # no column on the outer side of a join is NOT NULL
        one_row = sa.select(literal_number(1).label("n")).subquery()
        query = query.outerjoin_from(one_row, table, sa.text("1 = 0"))
    return query


def _create(
    destination: Destination,
    name: str,
    columns: Sequence[str],
    no_rows: sa.Select[Any],
    *,
    is_indexed: bool,
) -> None:
    inserter = destination.inserter
    templates = inserter.make_scratch
    if is_indexed and inserter.index_scratch:
        templates = inserter.index_scratch
    with destination.load.unguarded() as connection:
        key_parts = [
            inserter.as_key(column, sa.column(inserter.name(column))) for column in columns
        ]
        key = ", ".join(str(part.compile(connection)) for part in key_parts)
        rows = no_rows.compile(connection)
        try:
            for template in templates:
                connection.exec_driver_sql(template.format(name=name, rows=rows, key=key))
        except sa.exc.DBAPIError as error:
            if destination.load.database.fault(error) not in (Fault.NO_RIGHT, Fault.NO_LOGIN):
                raise
            raise DatabaseError(
                f"Writing to {destination.name} needs a temporary table ({Database.reason(error)})"
                ". Let this user read that table and create temporary tables."
            ) from None

"""Reading Talend's two tables, whatever their age. Nothing here writes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnClause,
    Connection,
    Label,
    TableClause,
    column,
    inspect,
    literal,
    select,
    table,
)

from etlmanage.db import Database
from etlmanage.errors import NotFound

BATCH = 500
DEFAULT_SCHEMA = "dwh_manage"
_REQUIRED_COLUMNS = {"job_instance_id", "job_name", "job_guid", "job_started_at", "return_code"}

Row = Mapping[str, Any]
Counters = Mapping[tuple[str, str], int]
"""A run's named counts, by name and type."""


class TalendTables:
    """Talend's table of runs and, if it is there, that of counters.

    Rows have their columns in lower case, and lack those that an older installation lacks.
    """

    def __init__(
        self, database: Database, *, schema: str | None, status_table: str, counters_table: str
    ) -> None:
        self._database = database
        with database.connection() as connection:
            status = _find_status_table(connection, database, schema, status_table)
            self._status_columns = _lower_case_columns(status)
            if missing := _REQUIRED_COLUMNS - self._status_columns.keys():
                raise NotFound(
                    f"{status_table} has no column {min(missing)}, so it is not Talend's table. "
                    "Check --status-table."
                )
            counters = _find_table(connection, status.schema, counters_table)
            self._counter_columns = {} if counters is None else _lower_case_columns(counters)

    def batches(self, *column_names: str) -> Iterator[list[Row]]:
        """Yield all runs by id, with the named columns or all. Each batch is a transaction."""
        names = column_names or tuple(self._status_columns)
        columns = [self._status_columns[name] for name in names]
        id = self._status_columns["job_instance_id"]
        query = select(*columns).order_by(id).limit(BATCH)
        rows = self._fetch(query)
        while rows:
            yield rows
            last_id = literal(rows[-1]["job_instance_id"], BigInteger)
            rows = self._fetch(query.where(id > last_id))

    def counters(self, batch: list[Row]) -> Mapping[int, Counters]:
        """Read the counters of a batch of runs, by the run's id."""
        if not self._counter_columns:
            return {}
        first_id = literal(batch[0]["job_instance_id"], BigInteger)
        last_id = literal(batch[-1]["job_instance_id"], BigInteger)
        in_batch = self._counter_columns["job_instance_id"].between(first_id, last_id)
        totals: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
        for row in self._fetch(select(*self._counter_columns.values()).where(in_batch)):
            name = row["counter_name"].rstrip()
            kind = row.get("counter_type") or ""
            totals[row["job_instance_id"]][name, kind] += row["counter_value"] or 0
        return totals

    def _fetch(self, query: Any) -> list[Row]:
        with self._database.connection() as connection:
            return [dict(row) for row in connection.execute(query).mappings()]


def _find_status_table(
    connection: Connection, database: Database, schema: str | None, name: str
) -> TableClause:
    """Find the table in the given schema or, without one, in the connection's or else Talend's."""
    schemas = [schema] if schema else [None, DEFAULT_SCHEMA]
    candidates = [_find_table(connection, candidate, name) for candidate in schemas]
    for candidate in candidates:
        if candidate is not None:
            return candidate
    where = f"the schema {schema} of {database.name}" if schema else database.name
    raise NotFound(
        f"There is no table {name} in {where}. Name it with --schema and --status-table."
    )


def _find_table(connection: Connection, schema: str | None, name: str) -> TableClause | None:
    """Find a table, whatever the case of its name and of its schema's."""
    inspector = inspect(connection)
    if schema:
        all_schemas = inspector.get_schema_names()
        spellings = [spelling for spelling in all_schemas if spelling.lower() == schema.lower()]
        if not spellings:
            return None
        if schema not in spellings:
            schema = spellings[0]
    # Not views: one of that name is etlmanage's.
    for table_name in inspector.get_table_names(schema):
        if table_name.lower() == name.lower():
            described = inspector.get_columns(table_name, schema)
            columns: list[ColumnClause[Any]] = [column(info["name"]) for info in described]
            return table(table_name, *columns, schema=schema)
    return None


def _lower_case_columns(talend_table: TableClause) -> dict[str, Label[Any]]:
    return {
        original.name.lower(): original.label(original.name.lower()) for original in talend_table.c
    }

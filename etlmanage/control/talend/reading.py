"""Reading Talend's two tables, whatever their age. Nothing here writes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import (
    BigInteger,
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
_REQUIRED = {"job_instance_id", "job_name", "job_guid", "job_started_at", "return_code"}

Row = Mapping[str, Any]
Counters = Mapping[tuple[str, str], int]
"""By name and type."""


class TalendTables:
    """Rows have their columns in lower case, and lack those that an older installation lacks."""

    def __init__(self, database: Database, schema: str | None, status: str, counters: str) -> None:
        self._database = database
        with database.connection() as connection:
            schemas = [schema] if schema else [None, DEFAULT_SCHEMA]
            found = [
                one for name in schemas if (one := _find(connection, name, status)) is not None
            ]
            if not found:
                where = f"the schema {schema} of {database.name}" if schema else database.name
                raise NotFound(
                    f"There is no table {status} in {where}. Name it with --schema and "
                    "--status-table."
                )
            self._status = _columns(found[0])
            if missing := _REQUIRED - self._status.keys():
                raise NotFound(
                    f"{status} has no column {min(missing)}, so it is not Talend's table. Check "
                    "--status-table."
                )
            beside = _find(connection, found[0].schema, counters)
            self._counters = {} if beside is None else _columns(beside)

    def batches(self, *only: str) -> Iterator[list[Row]]:
        """All runs by id, or `only` some columns. No transaction stays open between two."""
        id = self._status["job_instance_id"]
        query = (
            select(*(self._status[name] for name in only or self._status)).order_by(id).limit(BATCH)
        )
        rows = self._fetch(query)
        while rows:
            yield rows
            rows = self._fetch(query.where(id > literal(rows[-1]["job_instance_id"], BigInteger)))

    def counters(self, runs: list[Row]) -> Mapping[int, Counters]:
        found: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
        if self._counters:
            first, last = (literal(runs[place]["job_instance_id"], BigInteger) for place in (0, -1))
            wanted = self._counters["job_instance_id"].between(first, last)
            for row in self._fetch(select(*self._counters.values()).where(wanted)):
                key = row["counter_name"].rstrip(), row.get("counter_type") or ""
                found[row["job_instance_id"]][key] += row["counter_value"] or 0
        return found

    def _fetch(self, query: Any) -> list[Row]:
        with self._database.connection() as connection:
            return [dict(row) for row in connection.execute(query).mappings()]


def _find(connection: Connection, schema: str | None, name: str) -> TableClause | None:
    inspector = inspect(connection)
    if schema:
        spelled = [one for one in inspector.get_schema_names() if one.lower() == schema.lower()]
        if not spelled:
            return None
        schema = schema if schema in spelled else spelled[0]
    for one in inspector.get_table_names(schema):  # not views: one of that name is etlmanage's
        if one.lower() == name.lower():
            names = (found["name"] for found in inspector.get_columns(one, schema))
            return table(one, *map(column, names), schema=schema)
    return None


def _columns(of: TableClause) -> dict[str, Label[Any]]:
    return {one.name.lower(): one.label(one.name.lower()) for one in of.c}

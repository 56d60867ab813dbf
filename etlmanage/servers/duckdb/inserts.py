"""Rows into DuckDB, which reads them as an Arrow table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from etlmanage.servers.duckdb import types
from etlmanage.servers.inserts import PLACE, Constants, Field, Inserter
from etlmanage.values import arrow
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.shortcuts import kinds_in
from etlmanage.values.types import ColumnType, Family

_DATED = (Family.DATE, Family.TIMESTAMP, Family.INSTANT)
# Only a table's definition tells a computed column from one with a default.
_DEFINITION = """
    SELECT sql FROM duckdb_tables() WHERE table_name = ? AND database_name = current_database()
    AND schema_name = coalesce(?, current_schema())
"""
_ROWS = "etl_rows"
_TEXT = pa.string()


class DuckInserter(Inserter):
    def describe(self) -> Iterable[Field]:
        table = self.db.dialect.identifier_preparer.format_table(self.table)
        quote = self.db.dialect.identifier_preparer.quote_identifier
        made = self.db.exec_driver_sql(_DEFINITION, (self.table.name, self.table.schema)).scalar()
        for name, sql, takes_null, key, *_ in self.db.exec_driver_sql(f"DESCRIBE {table}").all():
            spelled = "|".join(map(re.escape, (name, quote(name))))
            generated = rf"[(,] ?({spelled}) {re.escape(sql)} GENERATED ALWAYS AS"
            yield Field(
                name=name,
                type=types.of_column(types.parsed(self.db, sql)),
                native=sql,
                is_key=key == "PRI",
                is_required=takes_null == "NO",
                is_computed=bool(re.search(generated, made or "")),
            )

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        """Any text may have a collation, of its own or by the session's default."""
        return sa.func.encode(column) if self.fields[name].native == "VARCHAR" else None

    def takes_arrow(self, field: Field, array: Any) -> bool:
        return arrow.holds(field.type, array)

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        quote = self.db.dialect.identifier_preparer.quote_identifier
        named: dict[str, Any] = {}
        selected = []
        for field, values in zip(fields, columns, strict=True):
            arrays = _arrays(values, field.type)
            # Named after the column, since an error of a cast tells only where its value came from.
            names = [field.name + " " * place for place in range(len(arrays))]
            named.update(zip(names, arrays, strict=True))
            selected.append(_cast(list(map(quote, names)), field))
        if PLACE in more:
            named[PLACE] = pa.array(range(more[PLACE], more[PLACE] + len(columns[0])), pa.int64())
        selected += [PLACE if name == PLACE else str(value) for name, value in more.items()]
        target = self.spelled(into, [*(field.name for field in fields), *more])
        driver: Any = self.db.connection.driver_connection
        driver.register(_ROWS, pa.table(named))
        self.db.exec_driver_sql(f"INSERT INTO {target} SELECT {', '.join(selected)} FROM {_ROWS}")
        driver.unregister(_ROWS)


def _cast(names: Sequence[str], field: Field) -> str:
    """The value that one of these columns has. A cast would make a NULL a member of a UNION."""
    if len(names) == 1 and field.type.family is not Family.OTHER:
        return f"{names[0]}::{field.native}"
    cases = (f"WHEN {name} IS NOT NULL THEN {name}::{field.native}" for name in names)
    return f"CASE {' '.join(cases)} END"


def _arrays(values: Any, to: ColumnType) -> list[Any]:
    """For DuckDB to cast. Each value is in one of them, and the others have NULL in its place."""
    if isinstance(values, pa.Array):
        return [values]
    kinds = kinds_in(values)
    if to.family is Family.OTHER and not kinds <= {str}:
        return _by_kind(values)
    if to.family in _DATED and kinds <= {date, datetime}:
        return [pa.array(values, arrow.arrow_type(to))]
    if to.family is Family.ARRAY and not kinds <= {list}:  # text, for DuckDB to read
        texts = [value if isinstance(value, str) else None for value in values]
        lists = [value if isinstance(value, list) else None for value in values]
        return [pa.array(texts, pa.string()), *_arrays(lists, to)]
    carrier = _carrier(to)
    if to.parts or (carrier == pa.string() and to.family is not Family.TEXT):
        values = [_carried(value, to, carrier) for value in values]
    return [pa.array(values, carrier)]


def _by_kind(values: Sequence[Any]) -> list[Any]:
    """For a UNION or VARIANT, in which each value has a type of its own."""

    def kind_of(value: Any) -> object:
        return type(value), getattr(value, "tzinfo", None) is None

    kinds = {kind_of(value) for value in values if value is not None}
    return [pa.array([v if kind_of(v) == kind else None for v in values]) for kind in kinds]


def _carrier(kind: ColumnType) -> Any:
    """The Arrow type that holds every value of such a column. For a time that is text."""
    if kind.parts:
        return arrow.nested_type(kind, _carrier)
    return pa.string() if kind.family in _DATED else arrow.arrow_type(kind)


def _carried(value: Any, kind: ColumnType, carrier: Any) -> Any:
    if value is None:
        return None
    if kind.family is Family.STRUCT:
        parts = zip(kind.fields, carrier, strict=True)
        return {name: _carried(value[name], part, own.type) for (name, part), own in parts}
    if kind.key and kind.element:
        key_type, item_type = carrier.key_type, carrier.item_type
        return [
            (_carried(key, kind.key, key_type), _carried(item, kind.element, item_type))
            for key, item in value
        ]
    if kind.element:
        item_type = carrier.value_type
        return [_carried(item, kind.element, item_type) for item in value]
    if carrier != _TEXT:
        return value
    text = types.spell(value)
    return types.with_own_era(text) if kind.family in _DATED else text

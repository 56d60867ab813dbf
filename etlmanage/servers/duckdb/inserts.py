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
        table = self.connection.dialect.identifier_preparer.format_table(self.table)
        quote = self.connection.dialect.identifier_preparer.quote_identifier
        name_and_schema = (self.table.name, self.table.schema)
        definition = self.connection.exec_driver_sql(_DEFINITION, name_and_schema).scalar()
        columns = self.connection.exec_driver_sql(f"DESCRIBE {table}").all()
        for name, sql, takes_null, key, *_ in columns:
            spelled = "|".join(map(re.escape, (name, quote(name))))
            generated = rf"[(,] ?({spelled}) {re.escape(sql)} GENERATED ALWAYS AS"
            yield Field(
                name=name,
                type=types.of_column(types.parsed(self.connection, sql)),
                native=sql,
                is_key=key == "PRI",
                is_required=takes_null == "NO",
                is_computed=bool(re.search(generated, definition or "")),
            )

    def as_exact_bytes(
        self, name: str, column: sa.ColumnElement[Any]
    ) -> sa.ColumnElement[Any] | None:
        """Compare text by its bytes: any may have a collation, its own or the session's default."""
        return sa.func.encode(column) if self.fields[name].native == "VARCHAR" else None

    def takes_arrow(self, field: Field, array: Any) -> bool:
        return arrow.can_cast_to(field.type, array)

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, constants: Constants
    ) -> None:
        quote = self.connection.dialect.identifier_preparer.quote_identifier
        arrays_by_name: dict[str, Any] = {}
        selected = []
        for field, values in zip(fields, columns, strict=True):
            arrays = _arrays(values, field.type)
            # Named after the column, since an error of a cast tells only where its value came from.
            # Spaces at the end keep several arrays for one column apart.
            names = [field.name + " " * place for place in range(len(arrays))]
            arrays_by_name.update(zip(names, arrays, strict=True))
            selected.append(_cast(list(map(quote, names)), field))
        if PLACE in constants:
            places = range(constants[PLACE], constants[PLACE] + len(columns[0]))
            arrays_by_name[PLACE] = pa.array(places, pa.int64())
        selected += [PLACE if name == PLACE else str(value) for name, value in constants.items()]
        target = self.table_with_columns(into, [*(field.name for field in fields), *constants])
        driver: Any = self.connection.connection.driver_connection
        driver.register(_ROWS, pa.table(arrays_by_name))
        self.connection.exec_driver_sql(
            f"INSERT INTO {target} SELECT {', '.join(selected)} FROM {_ROWS}"
        )
        driver.unregister(_ROWS)


def _cast(names: Sequence[str], field: Field) -> str:
    """SQL that casts whichever of these Arrow columns has a value to the field's type.

    NULL is left out of the cast where that could make it a member of a UNION.
    """
    if len(names) == 1 and field.type.family is not Family.OTHER:
        return f"{names[0]}::{field.native}"
    cases = (f"WHEN {name} IS NOT NULL THEN {name}::{field.native}" for name in names)
    return f"CASE {' '.join(cases)} END"


def _arrays(values: Any, column: ColumnType) -> list[Any]:
    """Put a column's values into Arrow arrays, for DuckDB to cast.

    Each value is in one of the arrays, and the others have NULL in its place.
    """
    if isinstance(values, pa.Array):
        return [values]
    kinds = kinds_in(values)
    if column.family is Family.OTHER and not kinds <= {str}:
        return _by_kind(values)
    if column.family in _DATED and kinds <= {date, datetime}:
        return [pa.array(values, arrow.arrow_type(column))]
    if column.family is Family.ARRAY and not kinds <= {list}:  # text, for DuckDB to read
        texts = [value if isinstance(value, str) else None for value in values]
        lists = [value if isinstance(value, list) else None for value in values]
        return [pa.array(texts, pa.string()), *_arrays(lists, column)]
    arrow_type = _arrow_type(column)
    is_sent_as_text = arrow_type == _TEXT and column.family is not Family.TEXT
    if column.parts or is_sent_as_text:
        values = [_for_arrow(value, column, arrow_type) for value in values]
    return [pa.array(values, arrow_type)]


def _by_kind(values: Sequence[Any]) -> list[Any]:
    """Make an array for each kind of value. In a UNION or VARIANT, each has a type of its own."""

    def kind_of(value: Any) -> object:
        return type(value), getattr(value, "tzinfo", None) is None

    kinds = {kind_of(value) for value in values if value is not None}
    return [
        pa.array([value if kind_of(value) == kind else None for value in values]) for kind in kinds
    ]


def _arrow_type(kind: ColumnType) -> Any:
    """The Arrow type that holds every value of such a column. For a time that is text."""
    if kind.parts:
        return arrow.nested_type(kind, _arrow_type)
    return pa.string() if kind.family in _DATED else arrow.arrow_type(kind)


def _for_arrow(value: Any, kind: ColumnType, arrow_type: Any) -> Any:
    """Give a value the form that its Arrow type takes, at any depth."""
    if value is None:
        return None
    if kind.family is Family.STRUCT:
        parts = zip(kind.fields, arrow_type, strict=True)
        return {name: _for_arrow(value[name], part, field.type) for (name, part), field in parts}
    if kind.key and kind.element:
        key_type = arrow_type.key_type
        item_type = arrow_type.item_type
        return [
            (_for_arrow(key, kind.key, key_type), _for_arrow(item, kind.element, item_type))
            for key, item in value
        ]
    if kind.element:
        item_type = arrow_type.value_type
        return [_for_arrow(item, kind.element, item_type) for item in value]
    if arrow_type != _TEXT:
        return value
    text = types.spell(value)
    return types.with_era_after_date(text) if kind.family in _DATED else text

"""Rows into DuckDB, which reads them as an Arrow table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from etlmanage.feeds import Batch, Columns
from etlmanage.servers.inserts import (
    PLACE,
    BadValue,
    Constants,
    Field,
    Holds,
    Inserter,
    kinds_in,
    time_of_day,
)

_HOLDS = {
    r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?": Holds.INTEGERS,
    r"JSON": Holds.JSON,
    r".*\]|(STRUCT|MAP)\(.*": Holds.COLLECTIONS,
}
# Only a table's definition tells a computed column from one with a default.
_DEFINITION = """
    SELECT sql FROM duckdb_tables() WHERE table_name = ? AND database_name = current_database()
    AND schema_name = coalesce(?, current_schema())
"""
_ROWS = "etl_rows"


class DuckInserter(Inserter):
    def describe(self) -> Iterable[Field]:
        table = self.db.dialect.identifier_preparer.format_table(self.table)
        quote = self.db.dialect.identifier_preparer.quote_identifier
        made = self.db.exec_driver_sql(_DEFINITION, (self.table.name, self.table.schema)).scalar()
        for name, kind, *_ in self.db.exec_driver_sql(f"DESCRIBE {table}"):
            holds = next((_HOLDS[one] for one in _HOLDS if re.fullmatch(one, kind)), Holds.OTHER)
            spelled = "|".join(map(re.escape, (name, quote(name))))
            generated = rf"[(,] ?({spelled}) {re.escape(kind)} GENERATED ALWAYS AS"
            is_computed = bool(re.search(generated, made or ""))
            yield Field(name=name, holds=holds, type=kind, is_computed=is_computed)

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        """Any text may have a collation, of its own or by the session's default."""
        return sa.func.encode(column) if self.fields[name].type == "VARCHAR" else None

    def insert_batch(
        self, into: sa.TableClause, fields: Mapping[int, Field], batch: Batch, more: Constants
    ) -> None:
        def fits(place: int, field: Field) -> bool:
            is_whole = pa.types.is_integer(batch.arrow.column(place).type)
            return field.holds is not Holds.JSON and (is_whole or field.holds is not Holds.INTEGERS)

        if batch.arrow is None or not all(fits(*one) for one in fields.items()):
            return super().insert_batch(into, fields, batch, more)
        return self._send(into, {f: [batch.arrow.column(at)] for at, f in fields.items()}, more)

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        arrays = {}
        for field, values in zip(fields, columns, strict=True):
            if field.type == "TIME" and timedelta in kinds_in(values):
                values = [time_of_day(one) if isinstance(one, timedelta) else one for one in values]
            try:
                arrays[field] = [_array(one) for one in _by_kind(values)]
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise BadValue(field, error) from None
        self._send(into, arrays, more)

    def _send(self, into: sa.TableClause, arrays: dict[Field, list[Any]], more: Constants) -> None:
        named: dict[str, Any] = {}
        values = []
        for field, parts in arrays.items():
            # Named after the column, since an error of a cast tells only where its value came from.
            names = [field.name + " " * place for place in range(len(parts))]
            named.update(zip(names, parts, strict=True))
            quoted = map(self.db.dialect.identifier_preparer.quote_identifier, names)
            values.append(f"coalesce({', '.join(f'{one}::{field.type}' for one in quoted)})")
        if PLACE in more:
            named[PLACE] = pa.array(range(more[PLACE], more[PLACE] + len(parts[0])))
        values += [PLACE if name == PLACE else str(value) for name, value in more.items()]
        target = self.spelled(into, [*(one.name for one in arrays), *more])
        driver: Any = self.db.connection.driver_connection
        driver.register(_ROWS, pa.table(named))
        self.db.exec_driver_sql(f"INSERT INTO {target} SELECT {', '.join(values)} FROM {_ROWS}")
        driver.unregister(_ROWS)


def _by_kind(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """One list for each kind of value, with None for the others. Arrow would make all alike."""

    def kind_of(value: Any) -> object:
        return type(value), getattr(value, "tzinfo", None) is None

    kinds = kinds_in(values)
    if len(kinds) < 2 and not kinds & {datetime, time}:
        yield values
    else:
        for kind in {kind_of(one) for one in values if one is not None}:
            yield [one if kind_of(one) == kind else None for one in values]


def _array(values: Sequence[Any]) -> Any:
    """What Arrow has no type for goes as text."""
    first = next((one for one in values if one is not None), None)
    if not isinstance(first, Decimal) and not (isinstance(first, time) and first.tzinfo):
        try:
            return pa.array(values)
        except OverflowError:
            if not isinstance(first, int):
                raise
    form = "f" if isinstance(first, Decimal) else ""  # without an exponent
    return pa.array([None if one is None else format(one, form) for one in values])

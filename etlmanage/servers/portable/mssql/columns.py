"""SQL Server's columns, from its manual. Times and decimals pass the drivers as text."""

from __future__ import annotations

from datetime import time
from decimal import Decimal
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mssql
from sqlalchemy.types import TypeEngine

from etlmanage.servers.portable import time_text
from etlmanage.servers.portable.columns import Change, TableColumns, Transfer, unchanged
from etlmanage.servers.portable.reads import SINGLE_FLOAT, Description, PortableReader
from etlmanage.servers.reflected import type_of
from etlmanage.values.spelling import scalar_text
from etlmanage.values.temporal.moments import since_epoch
from etlmanage.values.types import SINGLE, UNKNOWN, ColumnType, Family, integer

_DETAILS = sa.text(
    "SELECT name, scale, CAST(COLLATIONPROPERTY(collation_name, 'CodePage') AS INT)"
    " FROM sys.dm_exec_describe_first_result_set(:query, NULL, 0)"
).bindparams(sa.bindparam("query", type_=sa.Unicode))
"""What reflection leaves out."""
_UTF8 = 65001
_MOST_DIGITS = 7
_WIDEST: list[Any] = [mssql.TIME, mssql.DATETIME2, mssql.DATETIMEOFFSET]
_TIME, _DATETIME2, _DATETIMEOFFSET = (kind(_MOST_DIGITS) for kind in _WIDEST)

_FIXED = {
    kind.sql: kind
    for kind in (
        integer("TINYINT", 8, is_signed=False),
        integer("SMALLINT", 16),
        integer("INTEGER", 32),
        integer("BIGINT", 64),
        ColumnType(
            family=Family.DECIMAL, sql="MONEY", precision=19, scale=4, low=-(2**63), high=2**63 - 1
        ),
        ColumnType(
            family=Family.DECIMAL,
            sql="SMALLMONEY",
            precision=10,
            scale=4,
            low=-(2**31),
            high=2**31 - 1,
        ),
        ColumnType(
            family=Family.TIMESTAMP,
            sql="DATETIME",
            scale=3,
            ticks=300,
            low=since_epoch(1753),
            high=since_epoch(10_000) - 3000,
        ),
        ColumnType(
            family=Family.TIMESTAMP,
            sql="SMALLDATETIME",
            scale=0,
            least_unit="minute",
            low=since_epoch(1900),
            high=since_epoch(2079, 6, 7) - 1,
        ),
    )
}


class SqlServerColumns(TableColumns):
    def reflect(self) -> list[Any]:
        table = self.connection.dialect.identifier_preparer.format_table(self.table)
        found = self.connection.execute(_DETAILS, {"query": f"SELECT * FROM {table}"})
        details = {name: {"scale": scale, "code_page": page} for name, scale, page in found}
        return [{**column, **details.get(column["name"], {})} for column in super().reflect()]

    def type_of(self, column: Any) -> ColumnType:
        kind, page = column["type"], column.get("code_page")
        name = kind.__visit_name__
        if name in _FIXED:
            return _FIXED[name]
        if isinstance(kind, (sa.DateTime, sa.Time)):
            scale = column.get("scale", _MOST_DIGITS)
            family = {"DATETIMEOFFSET": Family.INSTANT, "TIME": Family.TIME}.get(name)
            sql = f"{name}({scale})"
            return type_of(kind, family=family or Family.TIMESTAMP, scale=scale, sql=sql)
        if name in ("CHAR", "VARCHAR", "TEXT") and page:
            is_utf8 = page == _UTF8
            return type_of(kind, counts_bytes=is_utf8, encoding=None if is_utf8 else f"cp{page}")
        return type_of(kind)

    def transfer(self, kind: ColumnType, native: TypeEngine[Any]) -> Transfer:
        """pymssql puts a decimal into the statement, where one with an exponent is a float."""
        if kind.family is not Family.DECIMAL:
            return _time_transfer(kind, native) or super().transfer(kind, native)
        if kind.scale == 0:  # it may be an identity, which SQLAlchemy knows only as an integer
            return Transfer(typed_as=sa.BigInteger(), to_driver=lambda number: Decimal(int(number)))
        return Transfer(to_driver="{:f}".format, from_parameter=partial(_cast, [native]))


class SqlServerReader(PortableReader):
    """Only in a query of a table's own columns can a time be exchanged for its text."""

    def describe(self) -> None:
        self._transfers: dict[int, Transfer] = {}
        if self.table is None:
            super().describe()
            return
        with self.connection.execute(self.query.where(sa.text("1 = 0"))) as empty:
            self.learn(empty)
        selected = []
        for place, name in enumerate(self.names):
            field = self.field(name)
            if field and (transfer := _time_transfer(field.type, field.native)):
                self._transfers[place] = transfer
            to_result = self._transfers[place].to_result if place in self._transfers else unchanged
            selected.append(to_result(sa.column(name)).label(f"etl_{place}"))
        self.run(self.query.with_only_columns(*selected, maintain_column_froms=True))

    def type_in_result(self, column: Description) -> ColumnType:
        return SINGLE_FLOAT if column[1] is float and column[4] == SINGLE else UNKNOWN

    def from_driver(self, place: int) -> Change | None:
        transfer = self._transfers.get(place)
        return transfer.from_driver if transfer else super().from_driver(place)

    def as_driver_gives(self, place: int) -> Change | None:
        return _to_microsecond if self.types[place].family is Family.TIME else None


def _time_transfer(kind: ColumnType, native: TypeEngine[Any]) -> Transfer | None:
    to_text: Change = partial(time_text.of_moment, digits=_MOST_DIGITS)
    from_text: Change = time_text.as_moment
    casts: list[TypeEngine[Any]]
    if kind.family is Family.TIME:
        to_text, from_text, casts = _clock_text, time_text.as_time, [_TIME]
    elif kind.family is Family.INSTANT:
        casts = [_DATETIMEOFFSET]
    elif kind.family is Family.TIMESTAMP:
        # The older types read text by the session's language. And as a key, a DATETIME's .003
        # does not equal a DATETIME2's.
        casts = [_DATETIME2, *([native] if kind.sql in _FIXED else [])]
    else:
        return None
    return Transfer(
        to_driver=to_text,
        from_parameter=partial(_cast, casts),
        to_result=_as_text,
        from_driver=from_text,
    )


def _cast(kinds: list[TypeEngine[Any]], value: Any) -> Any:
    for kind in kinds:
        value = sa.cast(value, kind)
    return value


def _as_text(column: Any) -> Any:
    return sa.func.CONVERT(sa.literal_column("VARCHAR(40)"), column, sa.literal_column("121"))


def _clock_text(value: time | str) -> str:
    return scalar_text(value)[: len("00:00:00.") + _MOST_DIGITS]


def _to_microsecond(value: time | str) -> time:
    return time.fromisoformat(value[: len("00:00:00.") + 6]) if isinstance(value, str) else value

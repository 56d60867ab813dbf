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
from etlmanage.servers.portable.columns import Change, TableColumns, Transfer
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
_UTF8_CODE_PAGE = 65001
_MOST_DIGITS = 7
"""The most digits of a second."""
_TIME = mssql.TIME(_MOST_DIGITS)  # type: ignore[no-untyped-call]
_DATETIME2 = mssql.DATETIME2(_MOST_DIGITS)  # type: ignore[no-untyped-call]
_DATETIMEOFFSET = mssql.DATETIMEOFFSET(_MOST_DIGITS)  # type: ignore[no-untyped-call]
_TIME_FAMILIES = {"DATETIMEOFFSET": Family.INSTANT, "TIME": Family.TIME}

_TYPES_BY_NAME = {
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
        rows = self.connection.execute(_DETAILS, {"query": f"SELECT * FROM {table}"})
        details = {name: {"scale": scale, "code_page": page} for name, scale, page in rows}
        return [{**column, **details.get(column["name"], {})} for column in super().reflect()]

    def type_of(self, column: Any) -> ColumnType:
        kind = column["type"]
        name = kind.__visit_name__
        if name in _TYPES_BY_NAME:
            return _TYPES_BY_NAME[name]
        if isinstance(kind, (sa.DateTime, sa.Time)):
            scale = column.get("scale", _MOST_DIGITS)
            family = _TIME_FAMILIES.get(name, Family.TIMESTAMP)
            return type_of(kind, family=family, scale=scale, sql=f"{name}({scale})")
        code_page = column.get("code_page")
        if name in ("CHAR", "VARCHAR", "TEXT") and code_page:
            is_utf8 = code_page == _UTF8_CODE_PAGE
            encoding = None if is_utf8 else f"cp{code_page}"
            return type_of(kind, counts_bytes=is_utf8, encoding=encoding)
        return type_of(kind)

    def transfer(self, kind: ColumnType, native: TypeEngine[Any]) -> Transfer:
        if kind.family is not Family.DECIMAL:
            return _time_transfer(kind, native) or super().transfer(kind, native)
        if kind.scale == 0:  # it may be an identity, which SQLAlchemy knows only as an integer
            return Transfer(typed_as=sa.BigInteger(), to_driver=lambda number: Decimal(int(number)))
        # pymssql puts a decimal into the statement, where one with an exponent is a float.
        return Transfer(to_driver="{:f}".format, from_parameter=partial(_cast, [native]))


class SqlServerReader(PortableReader):
    """Fetches times as text, which is possible only in a query of a table's own columns."""

    def describe(self) -> None:
        self._transfers: dict[int, Transfer] = {}
        if self.table is None:
            super().describe()
            return
        with self.connection.execute(self.query.where(sa.text("1 = 0"))) as empty:
            self.describe_result(empty)
        selected = []
        for place, name in enumerate(self.names):
            column: Any = sa.column(name)
            field = self.field(name)
            transfer = _time_transfer(field.type, field.native) if field else None
            if transfer:
                self._transfers[place] = transfer
                column = transfer.to_result(column)
            selected.append(column.label(f"etl_{place}"))
        self.run(self.query.with_only_columns(*selected, maintain_column_froms=True))

    def type_in_result(self, column: Description) -> ColumnType:
        type_code = column[1]
        precision = column[4]
        return SINGLE_FLOAT if type_code is float and precision == SINGLE else UNKNOWN

    def from_driver(self, place: int) -> Change | None:
        transfer = self._transfers.get(place)
        return transfer.from_driver if transfer else super().from_driver(place)

    def as_driver_gives(self, place: int) -> Change | None:
        return _to_microsecond if self.types[place].family is Family.TIME else None


def _time_transfer(kind: ColumnType, native: TypeEngine[Any]) -> Transfer | None:
    """How a column of times passes the driver as text. None for any other column."""
    to_text: Change = partial(time_text.of_moment, digits=_MOST_DIGITS)
    from_text: Change = time_text.as_moment
    casts: list[TypeEngine[Any]]
    if kind.family is Family.TIME:
        to_text = _clock_text
        from_text = time_text.as_time
        casts = [_TIME]
    elif kind.family is Family.INSTANT:
        casts = [_DATETIMEOFFSET]
    elif kind.family is Family.TIMESTAMP:
        # The older types read text by the session's language. And as a key, a DATETIME's .003
        # does not equal a DATETIME2's.
        is_older_type = kind.sql in _TYPES_BY_NAME
        casts = [_DATETIME2, native] if is_older_type else [_DATETIME2]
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
    """SQL for a time's text. Style 121 is ISO's form with a space."""
    return sa.func.CONVERT(sa.literal_column("VARCHAR(40)"), column, sa.literal_column("121"))


def _clock_text(value: time | str) -> str:
    return scalar_text(value)[: len("00:00:00.") + _MOST_DIGITS]


def _to_microsecond(value: time | str) -> time:
    return time.fromisoformat(value[: len("00:00:00.") + 6]) if isinstance(value, str) else value

"""The statement by which a user adds a column to a table that etlmanage does not alter."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from etlmanage.servers import server_of, verbatim
from etlmanage.targets.table_names import TableName
from etlmanage.values import widening
from etlmanage.values.types import ColumnType, Family

_STANDARD_TYPES: dict[Family, sa.types.TypeEngine[Any]] = {
    Family.BOOLEAN: sa.Boolean(),
    Family.INTEGER: sa.BigInteger(),
    Family.FLOAT: sa.Double(),
    Family.TEXT: sa.UnicodeText(),
    Family.BYTES: sa.LargeBinary(),
    Family.DATE: sa.Date(),
    Family.TIME: sa.Time(),
    Family.TIMESTAMP: sa.DateTime(),
    Family.INSTANT: sa.DateTime(timezone=True),
}
_UNKNOWN = "<type>"


def statement_to_add(connection: sa.Connection, table: TableName, column: str, sql: str) -> str:
    """Spell the ALTER TABLE for a column of the type `sql`."""
    # Many other servers refuse the second word.
    add = "ADD COLUMN" if server_of(connection).target.makes_tables else "ADD"
    preparer = connection.dialect.identifier_preparer
    name = preparer.format_table(sa.table(table.name, schema=table.schema))
    statement = f"ALTER TABLE {name} {add} {preparer.quote(column)} {sql}"
    return verbatim.for_people(connection.dialect, statement).rstrip()


def type_for(
    connection: sa.Connection, table: TableName, kind: ColumnType | None, source_server: str | None
) -> str:
    """Spell the target's type for values of a source's type, or a placeholder if none is known."""
    if kind is None:
        return _UNKNOWN
    server = server_of(connection)
    if not server.target.makes_tables:
        standard = _standard_type(kind)
        return _UNKNOWN if standard is None else standard.compile(connection.dialect)
    clause = sa.table(table.name, schema=table.schema)
    is_same_server = source_server == server.name
    return server.target.definition(connection, clause, is_same_server=is_same_server).declare(kind)


def _standard_type(kind: ColumnType) -> sa.types.TypeEngine[Any] | None:
    if kind.family is Family.DECIMAL:
        whole, scale = widening.digits(kind)
        return None if whole is None or scale is None else sa.Numeric(whole + scale, scale)
    if kind.family is Family.TEXT and (length := widening.longest(kind)):
        return sa.Unicode(length)
    return _STANDARD_TYPES.get(kind.family)

"""SQLite's columns. Each takes any value, and its declared type says what is meant by one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field
from etlmanage.servers.reads import Reader
from etlmanage.values.documents import is_document
from etlmanage.values.exact import JsonText
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.temporal.moments import DAY, since_epoch
from etlmanage.values.types import DOUBLE, ColumnType, Family

_COLUMNS = (
    'SELECT name, type, "notnull", pk, hidden FROM pragma_table_xinfo(?, ?) WHERE hidden <> 1'
)
# In the order of SQLite's own rules. Any other name has NUMERIC, which acts as INTEGER does.
_AFFINITIES = {
    "INT": Family.INTEGER,
    "CHAR|CLOB|TEXT": Family.TEXT,
    "BLOB|^$": Family.OTHER,
    "REAL|FLOA|DOUB": Family.FLOAT,
}
_FAMILIES = {
    "BOOL(EAN)?": Family.BOOLEAN,
    "NUMERIC|DECIMAL": Family.DECIMAL,
    "DATE(_CHAR)?": Family.DATE,
    "TIME(_CHAR)?": Family.TIME,
    "DATETIME(_CHAR)?|TIMESTAMP": Family.TIMESTAMP,
    "JSONB?": Family.JSON,
    "BLOB": Family.BYTES,
    r"\w*INT(EGER|\d)?": Family.INTEGER,
}
_ANY_YEAR: dict[str, Any] = {"low": since_epoch(-(10**7)), "high": since_epoch(10**7)}


def fields(connection: sa.Connection, table: sa.TableClause) -> list[Field]:
    found = connection.exec_driver_sql(_COLUMNS, (table.name, table.schema))
    return [
        Field(
            name=name,
            type=_type(declared),
            is_key=place_in_key > 0,
            is_required=bool(is_required),
            is_computed=hidden > 1,
        )
        for name, declared, is_required, place_in_key, hidden in found
    ]


def _type(declared: str) -> ColumnType:
    upper = declared.upper()
    affinity = next((a for words, a in _AFFINITIES.items() if re.search(words, upper)), None)
    name = upper.partition("(")[0].strip()
    family = next((f for words, f in _FAMILIES.items() if re.fullmatch(words, name)), None)
    if family is None:
        family = affinity if affinity in (Family.TEXT, Family.FLOAT) else Family.OTHER
    facts: dict[str, Any] = {}
    if family is Family.DECIMAL and (digits := re.findall(r"\d+", upper)):
        facts = {"precision": int(digits[0]), "scale": int(digits[1]) if digits[1:] else 0}
    elif family is Family.FLOAT:
        facts = {"precision": DOUBLE}
    elif family in (Family.DATE, Family.TIMESTAMP):
        facts = {"scale": 9, **_ANY_YEAR}
    elif family is Family.TIME:
        facts = {"scale": 9, "high": DAY}
    return ColumnType(family=family, sql=declared, affinity=affinity or Family.INTEGER, **facts)


class SqliteReader(Reader):
    def types_in_table(self) -> dict[str, ColumnType]:
        if not isinstance(self.table, sa.TableClause):
            return {}
        return {field.name: field.type for field in fields(self.connection, self.table)}

    def portions(self) -> Iterator[Columns]:
        for columns in super().portions():
            pairs = zip(columns, self.types, strict=True)
            yield [_documents(v) if kind.family is Family.JSON else v for v, kind in pairs]


def _documents(values: Any) -> list[Any]:
    """Nothing keeps other text out of such a column."""
    return [JsonText(v) if isinstance(v, str) and is_document(v) else v for v in values]

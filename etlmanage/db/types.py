"""Column types and clock expressions that mean the same on every server."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    DateTime,
    Dialect,
    Index,
    Integer,
    MetaData,
    String,
    Text,
    TypeDecorator,
    literal,
    text,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from etlmanage.servers import server_named

MYSQL = ("mysql", "mariadb")

# MariaDB compares text without regard to case unless told otherwise.
TABLE_OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in MYSQL
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}
# SQLite numbers rows by itself only in a column whose type is spelled INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")


class LongText(Text):
    """Text that may be longer than the 64 KiB of MariaDB's TEXT."""


class AnyText(TypeDecorator[str]):
    """Text that must come back as it was. Where a server may change it, it is stored as JSON.

    That is ASCII, which every character set holds, and never empty, which Oracle takes for NULL.
    """

    impl = Text
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Any:
        return None if _takes_any_text(dialect) else _unless_null(json.dumps)

    def result_processor(self, dialect: Dialect, coltype: object) -> Any:
        return None if _takes_any_text(dialect) else _unless_null(json.loads)


class AnyLongText(AnyText):
    impl = LongText
    cache_ok = True


def might_equal(column: ColumnElement[str], value: str, dialect: Dialect) -> ColumnElement[bool]:
    """A condition that an AnyText column has that value. It may also hold for similar values.

    Where the text is stored as JSON this is a LIKE, because Oracle has no = for a CLOB.
    """
    if _takes_any_text(dialect):
        return column == value
    pattern = re.sub("[^A-Za-z0-9]", "_", json.dumps(value))[:200]
    return column.like(literal(f"{pattern}%", String(201)))


def _takes_any_text(dialect: Dialect) -> bool:
    return server_named(dialect.name).target.takes_any_text


def _unless_null(convert: Callable[[str], str]) -> Callable[[str | None], str | None]:
    return lambda value: None if value is None else convert(value)


class WallTime(DateTime):
    """A time without a zone, to the microsecond on every server."""


class UtcTime(TypeDecorator[datetime]):
    """An instant, to the microsecond. Servers that keep no zone hold it as UTC."""

    impl = WallTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        value = value.astimezone(timezone.utc)
        return value.replace(tzinfo=None) if dialect.name in MYSQL else value

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        if value.tzinfo is None:
            return value.replace(tzinfo=timezone.utc)
        return value.astimezone(timezone.utc)


class now(FunctionElement[datetime]):
    """The server's clock, plus the seconds given as argument."""

    type = UtcTime()
    inherit_cache = True


def sparse_index(name: str, *columns: str, unique: bool = False, on: str | None = None) -> Index:
    """An index without the rows whose column `on` (default: the last) is NULL, where possible."""
    return Index(name, *columns, unique=unique, info={"not_null": on or columns[-1]})


def for_ddl(metadata: MetaData) -> MetaData:
    """Add each server's own options to the tables, before they are created.

    They are not part of the definitions, because naming one imports its dialect, which takes time.
    """
    for table in metadata.tables.values():
        table.dialect_kwargs.update(
            TABLE_OPTIONS, sqlite_autoincrement="never_reuses" in table.info
        )
        for index in table.indexes:
            if column := index.info.get("not_null"):
                where = text(f"{column} IS NOT NULL")
                index.dialect_kwargs.update(postgresql_where=where, sqlite_where=where)
    return metadata


@compiles(now)
def _spell_now(element: now, compiler: SQLCompiler, **options: Any) -> str:
    plain, later = server_named(compiler.dialect.name).now
    seconds = compiler.process(element.clauses, **options)
    return later.format(seconds) if seconds else plain


@compiles(LongText, *MYSQL)
def _spell_long_text(*_: Any, **__: Any) -> str:
    return "MEDIUMTEXT"


@compiles(WallTime, *MYSQL)
def _spell_wall_time(*_: Any, **__: Any) -> str:
    return "DATETIME(6)"

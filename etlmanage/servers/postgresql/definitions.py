"""The tables that etlmanage makes in PostgreSQL."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa

from etlmanage.servers import verbatim
from etlmanage.servers.definitions import INCREMENT_ID, MARK, Declared, Definition, signed
from etlmanage.servers.postgresql.inserts import PostgresInserter
from etlmanage.values.types import SINGLE, ColumnType, Family

_LONGEST_NAME = 63
_MOST_DIGITS = 1000
_BY_FAMILY = {
    Family.BOOLEAN: "boolean",
    Family.BYTES: "bytea",
    Family.BITS: "bit varying",
    Family.UUID: "uuid",
    Family.JSON: "jsonb",
    Family.DATE: "date",
    Family.TIME: "time without time zone",
    Family.TIME_WITH_ZONE: "time with time zone",
    Family.TIMESTAMP: "timestamp without time zone",
    Family.INSTANT: "timestamp with time zone",
    Family.INTERVAL: "interval",
    Family.ARRAY: "jsonb",
    Family.STRUCT: "jsonb",
    Family.MAP: "jsonb",
}
_IN_EVERY_DATABASE = {
    *("json", "jsonpath", "xml", "money", "oid", "pg_lsn", "tsvector", "tsquery"),
    *("inet", "cidr", "macaddr", "macaddr8"),
    *("point", "line", "lseg", "box", "path", "polygon", "circle"),
    *(f"{of}range" for of in ("int4", "int8", "num", "ts", "tstz", "date")),
    *(f"{of}multirange" for of in ("int4", "int8", "num", "ts", "tstz", "date")),
}
"""The types that another PostgreSQL's columns keep, although no other server has them."""
_CASCADES_TO = """
    SELECT conrelid::regclass::text FROM pg_constraint
    WHERE confrelid = to_regclass(%(table)s) AND confdeltype IN ('c', 'n', 'd')
"""
_VIEWS_ON = """
    SELECT DISTINCT r.ev_class::regclass::text FROM pg_depend d
    JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
    JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
    WHERE d.refobjid = to_regclass(%(table)s) AND a.attname = ANY (%(columns)s) ORDER BY 1
"""
_COMMENTS = """
    SELECT description FROM pg_description
    WHERE classoid = 'pg_class'::regclass AND objoid = to_regclass(%(table)s)
"""
_KEY_NAME = (
    "SELECT conname FROM pg_constraint WHERE conrelid = to_regclass(%(table)s) AND contype = 'p'"
)


class PostgresDefinition(Definition):
    ignores_case = False
    inserter = PostgresInserter
    integers: ClassVar = {"smallint": signed(16), "integer": signed(32), "bigint": signed(64)}

    def cascades_to(self) -> list[str]:
        return list(self._ask(_CASCADES_TO).scalars())

    def may_hide_rows(self) -> bool:
        return bool(self._ask("SELECT row_security_active(%(table)s::regclass)").scalar())

    def views_on(self, columns: Collection[str]) -> list[str]:
        return list(self._ask(_VIEWS_ON, columns=list(columns)).scalars())

    def is_marked(self) -> bool:
        return MARK in self._ask(_COMMENTS).scalars().all()

    def _ask(self, sql: str, **parameters: Any) -> sa.CursorResult[Any]:
        table = verbatim.for_people(self.connection.dialect, self.name)
        return self.connection.exec_driver_sql(sql, {"table": table, **parameters})

    def decimal(self, whole: int | None, scale: int | None) -> str:
        if whole is None or scale is None or whole + scale > _MOST_DIGITS:
            return "numeric"
        return f"numeric({whole + scale},{scale})"

    def other(self, kind: ColumnType, *, is_key: bool) -> str:
        if self.is_same_server and kind.sql in _IN_EVERY_DATABASE:
            return kind.sql
        if kind.family is Family.FLOAT:
            return "real" if kind.precision == SINGLE else "double precision"
        if kind.family is Family.ARRAY and kind.element and not kind.element.parts:
            return f"{self.declare(kind.element)}[]"
        return _BY_FAMILY.get(kind.family, "text")

    def can_be_key(self, kinds: Sequence[ColumnType]) -> bool:
        return self.is_same_server or super().can_be_key(kinds)

    def is_too_long(self, name: str) -> bool:
        return len(name.encode()) > _LONGEST_NAME  # it would be cut short

    def folded(self, table_name: str) -> str:
        return table_name

    def create(self, columns: Declared, key: Sequence[str]) -> list[str]:
        return super().create(columns, key=())

    def lock(self) -> list[str]:
        return [f"LOCK TABLE {self.name} NOWAIT"]

    def needs_reshape(self, key: Sequence[str]) -> bool:
        return bool(self.key) and super().needs_reshape(key)

    def reshape(
        self, *, added: Declared, retyped: Declared, widened: Collection[str], key: Sequence[str]
    ) -> list[str]:
        changes = []
        if self.needs_reshape(key):
            changes.append(f"DROP CONSTRAINT {self.quote(self._ask(_KEY_NAME).scalar_one())}")
            changes += [f"ALTER COLUMN {self.quote(name)} DROP NOT NULL" for name in self.key]
        for name, sql in retyped.items():
            changes.append(f"ALTER COLUMN {self.quote(name)} TYPE {sql} USING NULL")
        alter = f"ALTER TABLE {self.name} {', '.join(changes)}"
        return [f"DELETE FROM {self.name}", alter, *self.add(added)]

    def complete(self, key: Sequence[str], *, is_indexed: bool) -> list[str]:
        statements = []
        if not is_indexed:
            statements.append(f"CREATE INDEX ON {self.name} ({INCREMENT_ID})")
        if key and set(key) != set(self.key):  # last, since it locks readers out
            statements.append(f"ALTER TABLE {self.name} ADD PRIMARY KEY ({self.listed(key)})")
        return statements

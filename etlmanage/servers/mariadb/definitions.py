"""The tables that etlmanage makes in MariaDB."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import ClassVar

from etlmanage.servers.definitions import INCREMENT_ID, MARK, Declared, Definition, signed
from etlmanage.servers.inserts import Field
from etlmanage.servers.mariadb.inserts import MariaInserter
from etlmanage.servers.mariadb.types import is_mariadb
from etlmanage.values import widening
from etlmanage.values.types import SINGLE, ColumnType, Family

_LONGEST_NAME = 64
_MOST_DIGITS = 65
_MOST_SCALE = 30
_MOST_BITS = 64
_LONGEST_KEY = 3072
_BYTES_OF_CHARACTER = 4
_MOST_BYTES_OF_NUMBER_OR_TIME = 32
_UUID_LENGTH = 36
_BY_FAMILY = {
    Family.BOOLEAN: "tinyint(1)",
    Family.BYTES: "longblob",
    Family.UUID: f"varchar({_UUID_LENGTH})",  # its own type refuses some, and MySQL has none
    Family.DATE: "date",
    Family.JSON: "json",
    Family.ARRAY: "json",
    Family.STRUCT: "json",
    Family.MAP: "json",
}
_COMMENTS = """
    SELECT CAST(column_comment AS CHAR) FROM information_schema.columns
    WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s
"""
_CASCADES_TO = """
    SELECT CAST(table_name AS CHAR) FROM information_schema.referential_constraints
    WHERE unique_constraint_schema = COALESCE(%s, DATABASE()) AND referenced_table_name = %s
    AND delete_rule IN ('CASCADE', 'SET NULL')
"""


class MariaDefinition(Definition):
    inserter = MariaInserter
    integers: ClassVar = {
        "smallint": signed(16),
        "int": signed(32),
        "bigint": signed(64),
        "bigint unsigned": range(2**64),
    }

    def spelled(self, field: Field) -> str:
        return re.sub(r"\b((small|big)?int)\(\d+\)", r"\1", field.type.sql)  # a width is no limit

    def cascades_to(self) -> list[str]:
        names = (self.table.schema, self.table.name)
        return list(self.connection.exec_driver_sql(_CASCADES_TO, names).scalars())

    def is_marked(self) -> bool:
        names = (self.table.schema, self.table.name)
        return MARK in self.connection.exec_driver_sql(_COMMENTS, names).scalars().all()

    def decimal(self, whole: int | None, scale: int | None) -> str:
        widest_scale = _MOST_SCALE if scale is None else min(scale, _MOST_SCALE)
        if whole is not None and scale == widest_scale and whole + scale <= _MOST_DIGITS:
            return f"decimal({whole + scale},{scale})"
        return f"decimal({_MOST_DIGITS},{widest_scale})"

    def other(self, kind: ColumnType, *, is_key: bool) -> str:
        family = kind.family
        if self.is_same_server and kind.sql in ("uuid", "inet4", "inet6"):
            return kind.sql
        if family is Family.FLOAT:
            return "float" if kind.precision == SINGLE else "double"
        if family is Family.BITS and kind.is_padded and 0 < (kind.length or 0) <= _MOST_BITS:
            return f"bit({kind.length})"
        if time := self._time(kind, is_key=is_key):
            return time
        if is_key and family in (Family.TEXT, Family.BYTES):
            name = "varchar" if family is Family.TEXT else "varbinary"
            return f"{name}({widening.longest(kind)})"
        return _BY_FAMILY.get(family, "longtext")

    def _time(self, kind: ColumnType, *, is_key: bool) -> str | None:
        scale = 6 if kind.scale is None else min(kind.scale, 6)
        fraction = f"({scale})" if scale else ""
        if kind.family is Family.TIME or (kind.family is Family.INTERVAL and self.is_same_server):
            return f"time{fraction}"
        # Its TIMESTAMP ends in 2038, and where it is NOT NULL, the server may fill it in.
        if kind.family is Family.INSTANT and self.is_same_server and not is_key:
            return f"timestamp{fraction}"
        if kind.family in (Family.TIMESTAMP, Family.INSTANT):
            return f"datetime{fraction}"
        return None

    def can_be_key(self, kinds: Sequence[ColumnType]) -> bool:
        size = 0
        for kind in kinds:
            if kind.family in (Family.TEXT, Family.BYTES) and widening.longest(kind) is None:
                return False
            sql = self.declare(kind, is_key=True)
            if sql in ("longtext", "json"):
                return False
            if sized := re.fullmatch(r"var(char|binary)\((\d+)\)", sql):
                size += int(sized[2]) * (_BYTES_OF_CHARACTER if sized[1] == "char" else 1)
            else:
                size += _MOST_BYTES_OF_NUMBER_OR_TIME
        return size <= _LONGEST_KEY

    def is_too_long(self, name: str) -> bool:
        return len(name) > _LONGEST_NAME

    def folded(self, table_name: str) -> str:
        ignores_case = getattr(self.connection.dialect, "_casing", 0)  # lower_case_table_names
        return table_name.lower() if ignores_case else table_name

    def column(self, name: str, sql: str) -> str:
        if sql.startswith("varchar"):  # as a key, it must compare byte for byte, also its spaces
            exact = "utf8mb4_nopad_bin" if is_mariadb(self.connection) else "utf8mb4_0900_bin"
            sql += f" COLLATE {exact}"
        elif sql.startswith("timestamp"):
            sql += " NULL"
        return super().column(name, sql)

    def create(self, columns: Declared, key: Sequence[str]) -> list[str]:
        body = f"{self.body(columns, key)}, INDEX ({INCREMENT_ID})"
        return [f"CREATE TABLE {self.name} ({body}) ENGINE=InnoDB CHARACTER SET utf8mb4"]

    def create_marked(self, columns: Declared, key: Sequence[str]) -> list[str]:
        marked = f"{columns[INCREMENT_ID]} COMMENT '{MARK}'"  # so that the two commit together
        return self.create({**columns, INCREMENT_ID: marked}, key)

    def widen(self, columns: Declared) -> list[str]:
        return self._alter([self._modify(name, sql) for name, sql in columns.items()])

    def add(self, columns: Declared) -> list[str]:
        return self._alter([f"ADD COLUMN {self.column(*column)}" for column in columns.items()])

    def needs_reshape(self, key: Sequence[str]) -> bool:
        return bool(self.key) and super().needs_reshape(key)

    def reshape(
        self, *, added: Declared, retyped: Declared, widened: Collection[str], key: Sequence[str]
    ) -> list[str]:
        """Each of these commits, so the rows stay, with all the values that can."""
        statements = []
        emptied = [name for name in retyped if name not in widened]
        if self._drops_key(key, emptied):
            nullable = [self._modify(name, self.spelled(self.fields[name])) for name in self.key]
            statements += self._alter(["DROP PRIMARY KEY", *nullable])
        if emptied:
            nulls = ", ".join(f"{self.quote(name)} = NULL" for name in emptied)
            statements.append(f"UPDATE {self.name} SET {nulls}")
        changes = [self._modify(name, sql) for name, sql in retyped.items()]
        return [*statements, *self._alter(changes), *self.add(added)]

    def _drops_key(self, key: Sequence[str], emptied: Collection[str]) -> bool:
        return self.needs_reshape(key) or not set(self.key).isdisjoint(emptied)

    def complete(self, key: Sequence[str], *, is_indexed: bool) -> list[str]:
        if not self.fields or not key or set(key) == set(self.key):
            return []
        return self._alter([f"ADD PRIMARY KEY ({self.listed(key)})"])

    def _modify(self, name: str, sql: str) -> str:
        return f"MODIFY {self.column(name, sql)}"

    def _alter(self, changes: Sequence[str]) -> list[str]:
        return [f"ALTER TABLE {self.name} {', '.join(changes)}"] if changes else []

"""The DDL of the tables that etlmanage makes: a mirror's, and a plain copy's."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import sqlalchemy as sa

from etlmanage.servers.inserts import Field, Inserter
from etlmanage.values import widening
from etlmanage.values.types import SINGLE, ColumnType, Family

INCREMENT_ID = "increment_id"
MARK = "etlmanage made this table for a plain copy"
"""The comment on its `increment_id`, which a table that a user makes in its place lacks."""

Declared = Mapping[str, str]
"""By column, its type as the target's catalog spells it."""

_NEVER_IN_KEY = (Family.JSON, Family.ARRAY, Family.STRUCT, Family.MAP)


class Definition:
    """One table of the target, which need not exist, and the statements that make or change it.

    The statements are as the driver takes them. `is_same_server` says whether the types that it
    is asked to declare are those of its own kind of server.
    """

    is_rebuilt: ClassVar[bool] = False
    """Whether `reshape` makes the table anew."""
    ignores_case: ClassVar[bool] = True
    """Whether names of columns that differ only in case are one name."""
    inserter: ClassVar[type[Inserter]]
    integers: ClassVar[Mapping[str, range]]
    """Its integer types, from the smallest."""

    def __init__(
        self, connection: sa.Connection, table: sa.TableClause, *, is_same_server: bool
    ) -> None:
        self.connection = connection
        self.table = table
        self.is_same_server = is_same_server
        self.quote = connection.dialect.identifier_preparer.quote_identifier
        self.name = ".".join(self.quote(part) for part in (table.schema, table.name) if part)
        """The table's name, as SQL."""

    # The table as it is.

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        """Its columns. Empty if it does not exist."""
        return self.inserter(self.connection, self.table).fields

    @property
    def key(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.is_key]

    def spelled(self, field: Field) -> str:
        """The column's type, as `declare` would spell it."""
        return field.type.sql

    def cascades_to(self) -> list[str]:
        """Name the tables whose rows a foreign key deletes or changes along with this one's."""
        return []

    def may_hide_rows(self) -> bool:
        """Whether row-level security applies to this role here."""
        return False

    def views_on(self, columns: Collection[str]) -> list[str]:
        """Name the views that keep these columns from getting another type."""
        return []

    def is_marked(self) -> bool:
        """Whether it has the `MARK`."""
        raise NotImplementedError

    # Types and names.

    def declare(self, kind: ColumnType, *, is_key: bool = False) -> str:
        """Choose the type for a source's column. One that has no home here is stored as text."""
        if widening.has_range(kind):
            low, high = widening.integer_range(kind)
            for sql, values in self.integers.items():
                if low in values and high in values:
                    return sql
        if kind.family in (Family.INTEGER, Family.DECIMAL):
            return self.decimal(*widening.digits(kind))
        return self.other(kind, is_key=is_key)

    def decimal(self, whole: int | None, scale: int | None) -> str:
        """The type for so many digits before and after the point, or else the widest."""
        raise NotImplementedError

    def other(self, kind: ColumnType, *, is_key: bool) -> str:
        """The type for what is neither an integer nor a decimal."""
        raise NotImplementedError

    def is_wider(self, sql: str, old: ColumnType) -> bool:
        """Whether a column can go from `old` to this type, which `declare` chose for its family.

        It cannot where the server's widest type would cost it digits or its zone.
        """
        sizes = [int(size) for size in re.findall(r"\d+", sql)]
        if old.family in (Family.INTEGER, Family.DECIMAL):
            if not sizes:
                return True
            precision, scale = sizes
            whole, old_scale = widening.digits(old)
            if whole is None or old_scale is None:
                return False
            return precision - scale >= whole and scale >= old_scale
        if old.family is Family.FLOAT:
            return old.precision == SINGLE
        if old.family in (Family.TEXT, Family.BYTES):
            return old.length is not None
        if old.family is Family.ARRAY and old.element and sql.endswith("[]"):
            return self.is_wider(sql.removesuffix("[]"), old.element)
        has_same_name = sql.partition("(")[0] == old.sql.partition("(")[0]
        return has_same_name and bool(sizes) and sizes[0] > (old.scale or 0)

    def can_be_key(self, kinds: Sequence[ColumnType]) -> bool:
        return not any(kind.family in _NEVER_IN_KEY for kind in kinds)

    def is_too_long(self, name: str) -> bool:
        return False

    def folded(self, table_name: str) -> str:
        """A form that is equal for all spellings of one table's name."""
        return table_name.lower()

    # Statements.

    def create_schema(self) -> list[str]:
        """Make the table's schema, unless it is there. Even IF NOT EXISTS would need the right."""
        schema = self.table.schema
        if schema is None or sa.inspect(self.connection).has_schema(schema):
            return []
        return [f"CREATE SCHEMA IF NOT EXISTS {self.quote(schema)}"]

    def create(self, columns: Declared, key: Sequence[str]) -> list[str]:
        """Make the table. What is faster to make after the rows may be left to `complete`."""
        return [f"CREATE TABLE {self.name} ({self.body(columns, key)})"]

    def create_marked(self, columns: Declared, key: Sequence[str]) -> list[str]:
        """Make the table with the `MARK`. `columns` include `increment_id`."""
        comment = f"COMMENT ON COLUMN {self.name}.{INCREMENT_ID} IS '{MARK}'"
        return [*self.create(columns, key), comment]

    def lock(self) -> list[str]:
        """Keep all others from the table until the transaction ends, or else fail at once."""
        return []

    def widen(self, columns: Declared) -> list[str]:
        """Give columns of a marked table types that are `is_wider`. All values are kept."""
        return [
            f"ALTER TABLE {self.name} ALTER COLUMN {self.quote(name)} TYPE {sql}"
            for name, sql in columns.items()
        ]

    def rebuilds_to_widen(self, columns: Collection[str]) -> bool:
        """Whether `widen` makes the table anew, with only its types, key, indexes and triggers."""
        return False

    def add(self, columns: Declared) -> list[str]:
        return [
            f"ALTER TABLE {self.name} ADD COLUMN {self.column(name, sql)}"
            for name, sql in columns.items()
        ]

    def needs_reshape(self, key: Sequence[str]) -> bool:
        """Whether only `reshape` can give the table this primary key."""
        return set(self.key) != set(key)

    def reshape(
        self, *, added: Declared, retyped: Declared, widened: Collection[str], key: Sequence[str]
    ) -> list[str]:
        """Add and retype columns, and give up another key than this, before all rows are replaced.

        Those of `retyped` that are `widened` could keep their values. No other value is cast.
        """
        raise NotImplementedError

    def complete(self, key: Sequence[str], *, is_indexed: bool) -> list[str]:
        """Give the table the key and the index that it lacks, once it has its rows.

        `is_indexed` says whether an index serves `increment_id`, by which consumers read.
        """
        return []

    # Parts of statements.

    def column(self, name: str, sql: str) -> str:
        return f"{self.quote(name)} {sql}".rstrip()

    def body(self, columns: Declared, key: Sequence[str]) -> str:
        parts = [self.column(name, sql) for name, sql in columns.items()]
        if key:
            parts.append(f"PRIMARY KEY ({self.listed(key)})")
        return ", ".join(parts)

    def listed(self, names: Sequence[str]) -> str:
        return ", ".join(map(self.quote, names))


class RebuiltDefinition(Definition):
    """That of a server which cannot alter a key or an indexed column, and has no grants.

    There the table is made anew, in the transaction that loads it. Its views go by its name.
    """

    is_rebuilt = True

    def reshape(
        self, *, added: Declared, retyped: Declared, widened: Collection[str], key: Sequence[str]
    ) -> list[str]:
        columns = {name: self.spelled(field) for name, field in self.fields.items()}
        create = self.create({**columns, **retyped, **added}, key)
        return [f"DROP TABLE {self.name}", *create, *self.attachments()]

    def rebuilds_to_widen(self, columns: Collection[str]) -> bool:
        return True

    def widen(self, columns: Declared) -> list[str]:
        if not columns or not self.rebuilds_to_widen(columns):
            return super().widen(columns)
        present = {name: self.spelled(field) for name, field in self.fields.items()}
        rows = ".".join(self.quote(part) for part in (self.table.schema, "etl_widened") if part)
        return [
            f"CREATE TABLE {rows} AS SELECT * FROM {self.name}",
            f"DROP TABLE {self.name}",
            *self.create_marked({**present, **columns}, self.key),
            f"INSERT INTO {self.name} SELECT * FROM {rows}",
            f"DROP TABLE {rows}",
            *self.attachments(),
        ]

    def attachments(self) -> list[str]:
        """The statements that have made the table's indexes and triggers."""
        raise NotImplementedError


def signed(bits: int) -> range:
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1))

"""Reading a database as of one moment, for a mirror: its catalog, its rows and their hashes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any, ClassVar, NamedTuple

import sqlalchemy as sa

from etlmanage.model.batches import batches
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.servers import verbatim
from etlmanage.servers.reads import Reader
from etlmanage.values.types import ColumnType, Family

_MOST_ARGUMENTS = 50
"""How many values one function or sum takes. Servers limit arguments, and the depth of a sum."""

NEVER_HAS_COMMA = (
    Family.BOOLEAN,
    Family.INTEGER,
    Family.DECIMAL,
    Family.FLOAT,
    Family.BITS,
    Family.UUID,
    Family.DATE,
    Family.TIME,
    Family.TIME_WITH_ZONE,
    Family.TIMESTAMP,
    Family.INTERVAL,
)
"""The families whose text can stand between commas as it is."""

MakeReader = Callable[[sa.Connection, sa.Select[Any], sa.TableClause | None], Reader]
Columns = Mapping[str, ColumnType]
"""The types of some columns, by name and in their order."""


@frozen
class Relation:
    """A table or view in the catalog."""

    schema: str | None
    """None for the default schema."""
    name: str
    is_table: bool = True
    """False for a view or a partition, whose rows are another table's, and for the server's own."""

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name

    @property
    def clause(self) -> sa.TableClause:
        return sa.table(self.name, schema=self.schema)


Origin = Relation | sa.SelectBase | str
"""Where rows come from: a table or view, a query, or the text of one."""


class Totals(NamedTuple):
    """The number of some rows and the sum of their hashes, which together stand for them all."""

    rows: int = 0
    hash_sum: int = 0


def name_number(name: str) -> int:
    """A number that stands for a column's name in a hash. The sum of thousands has 63 bits."""
    return int(digest(name)[:12], 16)


class Snapshot:
    """Reads through one connection. As it stands here, it needs only SQLAlchemy's dialect."""

    def __init__(self, connection: sa.Connection, reader: MakeReader) -> None:
        self.connection = connection
        self._make_reader = partial(reader, connection)
        self.is_shared = False
        """Whether the connection is also the one that writes to the target."""

    # The transaction.

    def begin(self, origins: Sequence[Origin]) -> None:
        """Begin a transaction that only reads, and sees these as they are now until its end."""

    def share(self) -> None:
        """In place of `begin`, read in the open transaction that writes to the target."""
        self.is_shared = True

    def end(self) -> None:
        """Undo the settings that outlast the transaction."""

    def steady_texts(self, origin: Origin, columns: Columns) -> AbstractContextManager[None]:
        """In this block, keep settings out of these columns' text, where that can be."""
        return nullcontext()

    def spell_like(self, other: Snapshot) -> None:
        """Give the same text for a value as the other does, where that depends on a setting."""

    # The catalog.

    def schemas(self) -> list[str]:
        """Name the schemas whose tables and views can be read."""
        return sa.inspect(self.connection).get_schema_names()

    @property
    def default_schema(self) -> str | None:
        return self.connection.dialect.default_schema_name

    def relations(self, schema: str | None) -> list[Relation]:
        catalog = sa.inspect(self.connection)
        tables = [Relation(schema=schema, name=name) for name in catalog.get_table_names(schema)]
        views = [
            Relation(schema=schema, name=name, is_table=False)
            for name in catalog.get_view_names(schema)
        ]
        return [*tables, *views]

    def columns(self, origin: Origin) -> list[tuple[str, ColumnType]]:
        """List the name and type of each column. No row is read."""
        table = origin.clause if isinstance(origin, Relation) else None
        with closing(self._make_reader(self.no_rows(origin), table)) as reader:
            return list(zip(reader.names, reader.types, strict=True))

    def primary_key(self, table: Relation) -> list[str]:
        constraint = sa.inspect(self.connection).get_pk_constraint(table.name, table.schema)
        return constraint["constrained_columns"]

    # Queries.

    def quote(self, name: str) -> str:
        return self.connection.dialect.identifier_preparer.quote(name)

    def table_sql(self, table: Relation) -> str:
        return ".".join(self.quote(part) for part in (table.schema, table.name) if part)

    def select(self, origin: Origin, *columns: Any) -> sa.Select[Any]:
        rows: Any
        if isinstance(origin, Relation):
            rows = verbatim.from_clause(self.table_sql(origin))
        elif isinstance(origin, str):
            sql = verbatim.for_driver(self.connection.dialect, origin)
            rows = verbatim.from_clause(f"({sql}\n) q")  # it may end in a comment
        else:
            rows = origin.subquery("q")
        return sa.select(*columns).select_from(rows)

    def no_rows(self, origin: Origin) -> sa.Select[Any]:
        return self.select(origin, sa.literal_column("*")).where(sa.text("1 = 0"))

    def try_reading(self, table: Relation) -> None:
        """Raise the driver's error if this role may read none of the table's columns."""
        query = self.select(table, sa.literal_column("1")).where(sa.text("1 = 0"))
        self.connection.execute(query).close()

    def reader(self, origin: Origin, columns: Columns) -> Reader:
        """Begin to read these columns of all rows."""
        table = origin.clause if isinstance(origin, Relation) else None
        query = self.select(origin, *map(sa.column, columns))
        return self._make_reader(query, table)

    def as_text(self, name: str, kind: ColumnType) -> str:
        """Spell, for a person's query, the column in a form that any target holds."""
        form = sa.LargeBinary() if kind.family is Family.TEXT else sa.String(4000)
        return f"CAST({self.quote(name)} AS {form.compile(self.connection.dialect)})"


class NativeSnapshot(Snapshot):
    """That of a server which can be a mirror's target too, and takes any name in quotes."""

    sums: ClassVar[str] = "0, sum({0})"
    """SQL for the sum of the hashes `{0}` in two parts, of which the first counts 2**32 times."""

    def quote(self, name: str) -> str:
        return self.connection.dialect.identifier_preparer.quote_identifier(name)

    def labelled(self, names: Sequence[str]) -> list[sa.ColumnElement[Any]]:
        """These columns, under labels that no driver or server can mistake."""
        columns = [verbatim.expression(self.quote(name)) for name in names]
        return [column.label(f"c{place}") for place, column in enumerate(columns)]

    def reader(self, origin: Origin, columns: Columns) -> Reader:
        query = self.select(origin, *self.labelled(list(columns)))
        return self.read(query, list(columns.values()))

    def read(self, query: sa.Select[Any], types: Sequence[ColumnType]) -> Reader:
        """Begin to read a query. `types` are its columns', which the catalog knows best."""
        reader = self._make_reader(query, None)
        reader.types = list(types)
        return reader

    def totals_sql(self, hash_sql: str) -> list[str]:
        """Return SQL for the aggregates that `read_totals` takes."""
        return ["count(*)", *self.sums.format(hash_sql).split(", ", 1)]

    @staticmethod
    def read_totals(aggregates: Sequence[Any]) -> Totals:
        rows, high, low = aggregates
        return Totals(rows=rows, hash_sum=int(high or 0) * 2**32 + int(low or 0))

    def sorted_hashes(self, hashes: sa.Select[Any]) -> Iterator[Sequence[int]]:
        """Yield the values of a query's one column, `h`, in rising order and a block at a time."""
        query = hashes.order_by(sa.literal_column("h"))
        with closing(self._make_reader(query, None)) as reader:
            for (block,) in reader.portions():
                yield block


class HashingSnapshot(NativeSnapshot):
    """That of a server which hashes its rows."""

    hash_of: str
    """SQL for a signed 64-bit hash of the number `{names}` and the text `{values}`."""
    empty: ClassVar[str] = "''"
    """SQL for a text without characters."""

    def hash_sql(self, columns: Sequence[tuple[str, str, ColumnType]]) -> str:
        """Return SQL for a row's hash, over the names and values of its columns that are not NULL.

        Each column is given as its name in the hash, its name in the source, and its type.
        """
        names = []
        values = []
        for hashed_name, name, kind in sorted(columns, key=lambda column: column[0]):
            is_null = self.is_null(self.quote(name), kind)
            names.append(f"CASE WHEN {is_null} THEN 0 ELSE {name_number(hashed_name)} END")
            values.append(self.between_commas(self.quote(name), kind))
        sums = [f"({' + '.join(group)})" for group in batches(names, _MOST_ARGUMENTS)]
        while len(values) > _MOST_ARGUMENTS:
            # A group of NULLs must vanish, as its columns do.
            groups = batches(values, _MOST_ARGUMENTS)
            values = [
                f"nullif(concat_ws(',', {', '.join(group)}), {self.empty})" for group in groups
            ]
        all_values = f"concat_ws(',', {', '.join(values)})"
        return self.hash_of.format(names=" + ".join(sums), values=all_values)

    def is_null(self, column: str, kind: ColumnType) -> str:
        return f"{column} IS NULL"

    def between_commas(self, column: str, kind: ColumnType) -> str:
        """Return SQL for a text that differs for any two values, and whose end is plain to see.

        It must be NULL for NULL, and never empty.
        """
        raise NotImplementedError

    def is_among(self, hash_sql: str, hashes: Sequence[int]) -> str:
        return f"{hash_sql} IN ({','.join(map(str, hashes))})"

    def most_listed(self) -> int:
        """How many hashes `is_among` may be given."""
        return 250_000

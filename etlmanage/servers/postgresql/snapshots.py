"""PostgreSQL as a mirror reads it."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
import sqlalchemy as sa

from etlmanage.errors import DatabaseError
from etlmanage.servers import verbatim
from etlmanage.servers.postgresql import pipes
from etlmanage.servers.postgresql.connections import SNAPSHOT_NAME
from etlmanage.servers.postgresql.reads import PostgresReader
from etlmanage.servers.postgresql.types import Catalog
from etlmanage.servers.snapshots import (
    NEVER_HAS_COMMA,
    Columns,
    HashingSnapshot,
    Origin,
    Relation,
    Snapshot,
)
from etlmanage.values.types import ColumnType, Family

_TRIES = 5
_BEGIN = (
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY;"
    f"SET LOCAL application_name = '{SNAPSHOT_NAME}';"
)
# Not the time zone, on which the result of a view or query may depend.
_SETTINGS = (
    "SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; SET LOCAL jit = off;"
    "SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex"
)
# A table that was truncated, rewritten or made after the snapshot began looks empty in it.
_HAS_NEWER_TABLE = """
    SELECT EXISTS (
      SELECT FROM pg_locks l LEFT JOIN pg_class c ON c.oid = l.relation
      WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND (c.oid IS NULL
        OR c.relkind IN ('r', 'm') AND c.relfilenode NOT IN (0, pg_relation_filenode(c.oid))))
"""
_SCHEMAS = "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_(toast|temp)'"
_RELATIONS = """
    SELECT relname, relkind IN ('r', 'p') AND NOT relispartition
           AND nspname NOT IN ('pg_catalog', 'information_schema')
    FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = coalesce(%(schema)s, current_schema()) AND relkind IN ('r', 'p', 'v', 'm', 'f')
"""
_COLUMNS = """
    SELECT attname, atttypid::bigint, atttypmod FROM pg_attribute
    WHERE attrelid = %(table)s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
# The key of a table that others inherit from does not cover their rows.
_PRIMARY_KEY = """
    SELECT attname FROM pg_constraint
    JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
    WHERE conrelid = %(table)s::regclass AND contype = 'p' AND NOT EXISTS (
      SELECT FROM pg_inherits JOIN pg_class child ON child.oid = inhrelid
      WHERE inhparent = conrelid AND NOT child.relispartition)
    ORDER BY array_position(conkey, attnum)
"""
# Packed, a hash takes 8 bytes on its way. As a row of its own it takes over 20. Without the
# inner ORDER BY, the server would work it out anew wherever `h` stands.
_PACKED = """
    COPY (SELECT string_agg(int8send(h), '' ORDER BY h) FROM ({} ORDER BY 1) hashes
          GROUP BY h >> 52 ORDER BY h >> 52) TO STDOUT (FORMAT binary)
"""


class PostgresSnapshot(HashingSnapshot):
    hash_of = 'hashtextextended({values} COLLATE "C", {names})'

    def begin(self, origins: Sequence[Origin]) -> None:
        for _ in range(_TRIES):
            self.connection.exec_driver_sql(_BEGIN + _SETTINGS)
            for origin in origins:  # for its locks, which are held until the end
                self.connection.execute(self.select(origin, sa.literal_column("1")).limit(0))
            if not origins or not self.connection.exec_driver_sql(_HAS_NEWER_TABLE).scalar():
                return
            self.connection.rollback()
        raise DatabaseError(
            f"A table was truncated or made anew each of {_TRIES} times that it was about to be "
            "read. Run again when the source is calmer."
        )

    def share(self) -> None:
        super().share()
        self.connection.exec_driver_sql(_SETTINGS)

    @contextmanager
    def steady_texts(self, origin: Origin, columns: Columns) -> Iterator[None]:
        """A range or a composite shows its instants in the session's zone, so a table gets UTC."""
        is_table = isinstance(origin, Relation) and origin.is_table
        if not is_table or not any(kind.contains(Family.OTHER) for kind in columns.values()):
            yield
            return
        zone = self._zone()
        self._set_zone("UTC")
        try:
            yield
        finally:
            with suppress(sa.exc.SQLAlchemyError):  # then the transaction has failed
                self._set_zone(zone)

    def spell_like(self, other: Snapshot) -> None:
        if isinstance(other, PostgresSnapshot):
            self._set_zone(other._zone())  # noqa: SLF001

    def _zone(self) -> str:
        return str(self.connection.exec_driver_sql("SHOW TimeZone").scalar())

    def _set_zone(self, zone: str) -> None:
        self.connection.exec_driver_sql("SELECT set_config('TimeZone', %s, true)", (zone,)).close()

    def schemas(self) -> list[str]:
        return list(self.connection.exec_driver_sql(_SCHEMAS).scalars())

    def relations(self, schema: str | None) -> list[Relation]:
        rows = self.connection.exec_driver_sql(_RELATIONS, {"schema": schema})
        return [Relation(schema=schema, name=name, is_table=is_table) for name, is_table in rows]

    def columns(self, origin: Origin) -> list[tuple[str, ColumnType]]:
        if not isinstance(origin, Relation):
            return super().columns(origin)
        # From the catalog, since the role may have no right to an excluded column.
        rows: Sequence[Any] = self._ask_about(origin, _COLUMNS).all()
        catalog = Catalog(self.connection, [oid for _, oid, _ in rows])
        return [
            (name, catalog.type_of(catalog.native(oid, modifier))) for name, oid, modifier in rows
        ]

    def primary_key(self, table: Relation) -> list[str]:
        return list(self._ask_about(table, _PRIMARY_KEY).scalars())

    def _ask_about(self, table: Relation, sql: str) -> sa.CursorResult[Any]:
        name = verbatim.for_people(self.connection.dialect, self.table_sql(table))
        return self.connection.exec_driver_sql(sql, {"table": name})

    def try_reading(self, table: Relation) -> None:
        if self.is_shared:  # an error would end the job's transaction
            with self.connection.begin_nested():
                super().try_reading(table)
        else:
            super().try_reading(table)

    def as_text(self, name: str, kind: ColumnType) -> str:
        return f"{self.quote(name)}::text"

    def is_null(self, column: str, kind: ColumnType) -> str:
        if kind.family is Family.OTHER:  # a composite of NULLs IS NULL too
            return f"num_nulls({column}) = 1"
        return super().is_null(column, kind)

    def between_commas(self, column: str, kind: ColumnType) -> str:
        if kind.family in NEVER_HAS_COMMA and kind.family is not Family.BITS:  # which may be empty
            return column
        if kind.family is Family.INSTANT:
            return f"{column} AT TIME ZONE 'UTC'"
        if kind.family is Family.BYTES:
            return f"sha256({column})"
        if kind.family is Family.TEXT and not kind.is_padded:
            return f"quote_literal({column}::text)"
        if kind.contains(Family.INSTANT):  # an array, whose text follows the session's zone
            text = f"record_send(ROW({column}))::text"
        else:
            text = f"quote_literal(concat({column}))"  # a cast is not always the type's own text
        return f"CASE WHEN num_nulls({column}) = 0 THEN {text} END"

    def is_among(self, hash_sql: str, hashes: Sequence[int]) -> str:
        return f"{hash_sql} IN (SELECT unnest('{{{','.join(map(str, hashes))}}}'::bigint[]))"

    def sorted_hashes(self, hashes: sa.Select[Any]) -> Iterator[Sequence[int]]:
        driver = self.connection.connection.driver_connection
        if not isinstance(driver, psycopg.Connection):
            yield from super().sorted_hashes(hashes)
            return
        with closing(PostgresReader(self.connection, hashes, None)) as reader:
            copy_to = _PACKED.format(reader.sql)
        with driver.cursor() as cursor, pipes.copy_out(cursor, copy_to, reader.parameters) as copy:
            copy.set_types(["bytea"])
            for (packed,) in copy.rows():
                yield struct.unpack(f">{len(packed) // 8}q", packed)

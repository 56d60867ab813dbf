"""Passing rows from one PostgreSQL to another without reading them.

They go in COPY's binary format, which no setting of either session changes.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import psycopg
import sqlalchemy as sa

from etlmanage.errors import DatabaseError
from etlmanage.secrets.masking import mask
from etlmanage.servers.inserts import Field
from etlmanage.servers.postgresql.reads import PostgresReader
from etlmanage.servers.postgresql.types import FIRST_USER_OID, NativeType
from etlmanage.values.types import ColumnType, Family

_BLOCK_BYTES = 2**16


def can_pipe(source: Any, target: Any) -> bool:
    """Whether both driver connections are psycopg's, and have the same encoding."""
    return (
        isinstance(source, psycopg.Connection)
        and isinstance(target, psycopg.Connection)
        and source.info.encoding == target.info.encoding
    )


def select_list(reader: PostgresReader, fields: Mapping[int, Field]) -> list[str] | None:
    """Return SQL for the reader's column at each place, in the binary form of its field.

    None means that a value might change on the way.
    """
    columns = []
    for place, field in fields.items():
        column = _cast_for(field, f"c{place}", reader.natives[place], reader.types[place])
        if column is None:
            return None
        columns.append(column)
    return columns


def _cast_for(field: Field, column: str, native: NativeType, kind: ColumnType) -> str | None:
    """Cast a source's column of that type to the field's. None if a value might change."""
    target = field.type
    if kind.family is Family.UUID and target.family is Family.TEXT:
        return f"{column}::text"

    are_texts = kind.family is Family.TEXT and target.family is Family.TEXT
    if are_texts and not kind.is_padded and not target.is_padded:
        return _cast_text(column, kind, target)

    is_same_builtin = native.oid == field.native.oid and native.oid < FIRST_USER_OID
    is_integer = kind.family is Family.INTEGER
    is_jsonb_to_json = native.name == "jsonb" and field.native.name == "json"
    if (is_same_builtin or is_integer or is_jsonb_to_json) and target.covers(kind):
        return f"{column}::{field.native.sql}"

    keeps_whole_numbers = target.family is Family.DECIMAL and (target.scale or 0) >= 0
    if is_integer and keeps_whole_numbers:
        return f"{column}::numeric"
    return None


def _cast_text(column: str, kind: ColumnType, target: ColumnType) -> str | None:
    text = f"{column}::text"
    if target.length is None or target.covers(kind):
        return text
    if target.counts_bytes:
        return None
    # The target would cut spaces off a value that is too long. With one more letter, it refuses it.
    return f"CASE WHEN length({text}) > {target.length} THEN {text} || '.' ELSE {text} END"


def copy_rows(
    reader: PostgresReader, columns: Sequence[str], *, target: Any, copy_from: str
) -> int:
    """Send these columns of the reader's query to the target's `copy_from`, and count the rows."""
    aliases = ", ".join(f"c{place}" for place in range(len(reader.names)))
    select = f"SELECT {', '.join(columns)} FROM ({reader.sql}) q ({aliases})"
    copy_to = f"COPY ({select}) TO STDOUT (FORMAT binary)"
    source = reader.connection.connection.driver_connection
    total = 0  # the target's own count lacks the rows that a trigger has put elsewhere
    with (
        target.cursor() as cursor,
        cursor.copy(f"{copy_from} (FORMAT binary)") as copy,
        closing(_read_blocks(source, copy_to, reader.parameters)) as blocks,
    ):
        for block, row_count in blocks:
            copy.write(block)
            total += row_count
    return total


def _read_blocks(
    source: Any, copy_to: str, parameters: Any
) -> Generator[tuple[bytearray, int], None, None]:
    """Gather the rows, which the server sends one by one, into blocks.

    The last block comes with the number of all rows, and each other one with 0.
    """
    block = bytearray()
    with (
        reporting_source_errors(),
        source.cursor() as cursor,
        cursor.copy(copy_to, parameters) as copy,
    ):
        # psycopg waits for a row. Those that have arrived with it are taken straight from libpq,
        # since going through psycopg would take most of the time.
        get_copy_data = source.pgconn.get_copy_data
        while row := copy.read():
            size = len(row)
            while size > 0:  # 0 when libpq's buffer is empty, and -1 after the last row
                block += row
                size, row = get_copy_data(1)  # 1: do not wait
            if len(block) > _BLOCK_BYTES:
                yield block, 0
                block = bytearray()
            if size < 0:
                break
        row_count = _finish_copy(source, cursor)
    yield block, row_count


def _finish_copy(source: Any, cursor: Any) -> int:
    """Collect the outcome of a COPY TO. Raise its error, or return its number of rows."""
    row_count: int = cursor.rowcount  # right only if psycopg itself has seen the end
    results = list(iter(source.pgconn.get_result, None))
    for result in results:
        if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(result, source.info.encoding)
        row_count = result.command_tuples
    return row_count


@contextmanager
def reporting_source_errors() -> Iterator[None]:
    """Report the driver's errors as the source's, so that none is taken for the target's."""
    try:
        yield
    except (psycopg.Error, sa.exc.DBAPIError) as error:
        driver_error = getattr(error, "orig", error)
        reason = mask(str(driver_error).splitlines()[0])
        raise DatabaseError(
            f"Cannot read the source: {reason}. Mend what that message names, then run again."
        ) from None

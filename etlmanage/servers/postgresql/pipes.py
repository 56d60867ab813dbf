"""Passing rows from one PostgreSQL to another without reading them.

They go in COPY's binary format, which no setting of either session changes.
"""

from __future__ import annotations

import struct
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import psycopg
import sqlalchemy as sa

from etlmanage.errors import DatabaseError
from etlmanage.secrets.masking import mask
from etlmanage.servers.inserts import PLACE, Constants, Field
from etlmanage.servers.postgresql.reads import PostgresReader, as_fetched
from etlmanage.servers.postgresql.types import FIRST_USER_OID, NativeType
from etlmanage.values.types import ColumnType, Family

_BLOCK_BYTES = 2**16
_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_TRAILER = b"\xff\xff"
_FIRST_VALUE = struct.Struct(">6xq")
"""A row begins with its number of columns and its first value's length."""

_Blocks = Generator[tuple[bytearray, int], None, None]
"""Whole rows in COPY's format, each block with their number."""


class _Receiver(Protocol):
    """What a pipe needs of the target's `Inserter`."""

    connection: sa.Connection
    fields: dict[str, Field]

    def copy_from(self, into: sa.TableClause, names: Sequence[str]) -> str: ...


def can_pipe(source: Any, target: Any) -> bool:
    """Whether they are two driver connections of psycopg's, and have the same encoding."""
    return (
        isinstance(source, psycopg.Connection)
        and isinstance(target, psycopg.Connection)
        and source is not target
        and source.info.encoding == target.info.encoding
    )


class PostgresPipe:
    """One COPY TO, whose rows go into one COPY FROM after another. See `Pipe`."""

    def __init__(self, reader: PostgresReader, receiver: _Receiver) -> None:
        self._reader = reader
        self._receiver = receiver
        self.names: Sequence[str] = reader.names
        self.has_begun = False
        self.is_done = False
        self.part_bytes: int | None = None
        self.wanted: Container[int] | None = None
        self._blocks: _Blocks | None = None

    def send(
        self, into: sa.TableClause, fields: Mapping[int, Field], constants: Constants
    ) -> int | None:
        self._blocks = self._blocks or self._open(fields, constants)
        if self._blocks is None:
            return None
        self.has_begun = True
        names = [field.name for field in fields.values()] + list(constants)
        copy_from = f"{self._receiver.copy_from(into, names)} (FORMAT binary)"
        target: Any = self._receiver.connection.connection.driver_connection
        total = 0  # the target's own count lacks the rows that a trigger has put elsewhere
        size = 0
        try:
            with target.cursor() as cursor, cursor.copy(copy_from) as copy:
                copy.write(_HEADER)
                for block, row_count in self._blocks:
                    copy.write(block)
                    total += row_count
                    size += len(block)
                    if self.part_bytes and size >= self.part_bytes:
                        break
                else:
                    self.is_done = True
                copy.write(_TRAILER)
        except BaseException:
            self.close()
            raise
        return total

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()

    def _open(self, fields: Mapping[int, Field], constants: Constants) -> _Blocks | None:
        """Prepare the COPY TO, with each column in the binary form of its field.

        None means that a value might change on the way.
        """
        reader = self._reader
        columns = []
        for place, field in fields.items():
            column = _cast_for(field, f"c{place}", reader.natives[place], reader.types[place])
            if column is None:
                return None
            columns.append(column)
        for name, value in constants.items():
            if name == PLACE:
                columns.append(f"({value} - 1 + row_number() OVER ())::bigint")
            else:
                columns.append(f"({value})::{self._receiver.fields[name].native.sql}")
        if any(kind.contains(Family.OTHER) for kind in reader.types):  # it may go as its text
            with reporting_source_errors():
                reader.fix_settings()
        aliases = ", ".join(f"c{place}" for place in range(len(reader.names)))
        select = f"SELECT {', '.join(columns)} FROM ({reader.sql}) q ({aliases})"
        source = reader.connection.connection.driver_connection
        copy_to = f"COPY ({select}) TO STDOUT (FORMAT binary)"
        return _read_blocks(source, copy_to, reader.parameters, self.wanted)


def _cast_for(field: Field, column: str, native: NativeType, kind: ColumnType) -> str | None:
    """Cast a source's column of that type to the field's. None if a value might change."""
    target = field.type
    if kind.family is Family.UUID and target.family is Family.TEXT:
        return f"{column}::text"

    are_texts = kind.family is Family.TEXT and target.family is Family.TEXT
    if are_texts and not kind.is_padded and not target.is_padded:
        return _cast_text(column, kind, target)

    is_any_text = field.native.name == "text"
    if is_any_text and kind.family in (Family.TEXT, Family.OTHER):
        return as_fetched(column, kind)

    has_labels = kind.element is not None and kind.element.labels is not None
    if has_labels and field.native.name == "_text":
        return f"{column}::text[]"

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


def copy_out(cursor: Any, copy_to: str, parameters: Any) -> Any:
    """Begin a COPY TO. Without parameters, psycopg would leave its percent signs doubled."""
    return cursor.copy(copy_to, parameters) if parameters else cursor.copy(copy_to % ())


def _read_blocks(
    source: Any, copy_to: str, parameters: Any, wanted: Container[int] | None
) -> _Blocks:
    """Gather the rows, which the server sends one by one, into blocks."""
    block = bytearray()
    row_count = 0
    with (
        reporting_source_errors(),
        source.cursor() as cursor,
        copy_out(cursor, copy_to, parameters) as copy,
    ):
        # psycopg waits for a row. Those that have arrived with it are taken straight from libpq,
        # since going through psycopg would take most of the time.
        get_copy_data = source.pgconn.get_copy_data
        row = copy.read()[len(_HEADER) :]
        size = len(row)
        while size != len(_TRAILER):
            if wanted is None or _FIRST_VALUE.unpack_from(row)[0] in wanted:
                block += row
                row_count += 1
            size, row = get_copy_data(1)  # 1: do not wait
            if size == 0:  # libpq's buffer is empty
                if len(block) > _BLOCK_BYTES:
                    yield block, row_count
                    block = bytearray()
                    row_count = 0
                row = copy.read()
                size = len(row)
            elif size < 0:  # an error has ended it
                _raise_error(source)
        copy.read()  # its outcome
    yield block, row_count


def _raise_error(source: Any) -> None:
    first, *_ = iter(source.pgconn.get_result, None)
    raise psycopg.errors.error_from_result(first, source.info.encoding)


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

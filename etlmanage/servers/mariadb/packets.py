"""Keeping each INSERT within `max_allowed_packet`. At a larger one the server hangs up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from operator import length_hint
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field, RowTooLarge
from etlmanage.values.rows.feeds import Columns

_BYTES_PER_CHARACTER = 4
"""The most bytes that a character or a byte takes in a statement."""
_BYTES_PER_VALUE = 80
"""The most bytes that a number or a time takes, or the quotes around a text."""
_ESCAPED_BYTES = b"\0\n\r\x1a\\'\""


def parts_that_fit(
    connection: sa.Connection,
    fields: Sequence[Field],
    columns: Columns,
    *,
    limit: int,
    overhead: int,
) -> Iterator[slice]:
    """Cut the rows into statements of at most `limit` bytes, of which `overhead` are not values.

    Raises RowTooLarge for a row that does not fit by itself.
    """
    room = limit - overhead
    row_count = len(columns[0])
    if sum(map(_most_bytes, columns)) + row_count * _BYTES_PER_VALUE <= room:
        yield slice(0, row_count)
        return
    start = 0
    bytes_used = 0
    for place, row in enumerate(zip(*columns, strict=True)):
        row_bytes = _most_bytes(row) + _BYTES_PER_VALUE  # for the increment's id and the place
        if row_bytes > room:  # that is only an upper bound, so measure it
            sizes = [_exact_bytes(connection, value) for value in row]
            if sum(sizes) > room:
                largest_field = fields[sizes.index(max(sizes))]
                raise RowTooLarge(
                    largest_field,
                    row=place,
                    why=f"the row takes {sum(sizes) + overhead:,} bytes to send, and the server's "
                    f"max_allowed_packet is {limit:,}",
                    move="Raise max_allowed_packet on the server, or shorten the value.",
                )
        if bytes_used and bytes_used + row_bytes > room:
            yield slice(start, place)
            start = place
            bytes_used = 0
        bytes_used += row_bytes
    yield slice(start, row_count)


def _most_bytes(values: Sequence[Any]) -> int:
    """Return a quick upper bound for the bytes that these values take in a statement."""
    characters = sum(map(length_hint, values))  # 0 for a value that has no length
    return _BYTES_PER_CHARACTER * characters + _BYTES_PER_VALUE * len(values)


def _exact_bytes(connection: sa.Connection, value: Any) -> int:
    """Count the bytes that a value takes in a statement, with its quotes and comma."""
    if not isinstance(value, bytes):
        return _escaped_length(str(value).encode(errors="replace")) + len("'', ")
    if _sends_hex(connection):
        return 2 * len(value) + len("_binary X'', ")
    return _escaped_length(value) + len("_binary'', ")


def _escaped_length(data: bytes) -> int:
    return len(data) + sum(map(data.count, _ESCAPED_BYTES))


def _sends_hex(connection: sa.Connection) -> bool:
    """Whether the driver writes bytes as hexadecimal digits."""
    cursor: Any
    with closing(connection.connection.cursor()) as cursor:
        if not hasattr(cursor, "mogrify"):
            return False
        return b"zz".hex() in cursor.mogrify("%s", [b"zz"]).lower()

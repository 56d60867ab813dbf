"""Keeping each INSERT within `max_allowed_packet`. At a larger one the server hangs up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from operator import length_hint
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field, RowTooLarge
from etlmanage.values.rows.feeds import Columns

_PER_CHARACTER = 4
"""The most bytes that a character or a byte takes in a statement."""
_PER_VALUE = 80
"""The most that a number or a time takes, or the quotes around a text."""
_ESCAPED = b"\0\n\r\x1a\\'\""


def parts_that_fit(
    connection: sa.Connection, fields: Sequence[Field], columns: Columns, limit: int, overhead: int
) -> Iterator[slice]:
    """Cut the rows into statements of at most `limit` bytes, of which `overhead` are not values.

    Raises RowTooLarge for a row that does not fit by itself.
    """
    room, count = limit - overhead, len(columns[0])
    if sum(map(_most_bytes, columns)) + count * _PER_VALUE <= room:
        yield slice(0, count)
        return
    start = used = 0
    for at, row in enumerate(zip(*columns, strict=True)):
        size = _most_bytes(row) + _PER_VALUE  # for the increment's id and the row's place
        if size > room:
            sizes = [_bytes(connection, value) for value in row]
            if sum(sizes) > room:
                raise RowTooLarge(
                    fields[sizes.index(max(sizes))],
                    row=at,
                    why=f"the row takes {sum(sizes) + overhead:,} bytes to send, and the server's "
                    f"max_allowed_packet is {limit:,}",
                    move="Raise max_allowed_packet on the server, or shorten the value.",
                )
        if used and used + size > room:
            yield slice(start, at)
            start, used = at, 0
        used += size
    yield slice(start, count)


def _most_bytes(values: Sequence[Any]) -> int:
    return _PER_CHARACTER * sum(map(length_hint, values)) + _PER_VALUE * len(values)


def _bytes(connection: sa.Connection, value: Any) -> int:
    """What a value takes in a statement, with its quotes and comma."""
    if isinstance(value, bytes) and _sends_hex(connection):
        return 2 * len(value) + len("_binary X'', ")
    if isinstance(value, bytes):
        return _escaped_length(value) + len("_binary'', ")
    return _escaped_length(str(value).encode(errors="replace")) + len("'', ")


def _escaped_length(data: bytes) -> int:
    return len(data) + sum(map(data.count, _ESCAPED))


def _sends_hex(connection: sa.Connection) -> bool:
    cursor: Any
    with closing(connection.connection.cursor()) as cursor:
        return hasattr(cursor, "mogrify") and "7a7a" in cursor.mogrify("%s", [b"zz"]).lower()

"""A mirrored table's rows on their way into `write()`."""

from __future__ import annotations

import shlex
from collections.abc import Generator, Iterator
from dataclasses import replace
from datetime import timezone
from itertools import islice

from etlmanage.mirror.hashes import HashFile
from etlmanage.mirror.originals import Original
from etlmanage.mirror.tables import ROW_HASH
from etlmanage.servers import verbatim
from etlmanage.servers.snapshots import Relation
from etlmanage.targets.sql.own.tables import Shape
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Batch, Columns, Feed, OpenPipe, Pipe
from etlmanage.values.rules import WriteRules
from etlmanage.values.temporal import nested
from etlmanage.values.types import Family, SourceColumns

PART_BYTES = 2**24
"""About how much of a first load commits at a time."""


class MirrorFeed(Feed):
    """The wanted rows of an original, or else all. It is written again and again until `is_done`.

    With `in_parts`, each write takes about `PART_BYTES`.
    """

    def __init__(
        self, original: Original, shape: Shape, wanted: HashFile | None, *, in_parts: bool = False
    ) -> None:
        self._original = original
        self._shape = shape
        self._wanted = wanted
        self._in_parts = in_parts
        self._names = [ROW_HASH, *shape.columns]
        self._queries = original.queries(wanted)
        self._next_query = next(self._queries, None)
        self._pipe: Pipe | None = None
        self._portions: Iterator[Columns] | None = None
        self.is_done = False

    def take_rules(self, rules: WriteRules) -> None:
        self.rules = replace(
            rules,
            is_copy=True,
            timezone=timezone.utc,  # for an instant, where the target has no type for one
            undeclared=[
                name
                for name, kind in self._shape.columns.items()
                if kind.family is Family.DECIMAL and kind.scale is None
            ],
            way_out=self.way_out,
        )

    def close(self) -> None:
        """Let go of the source's connection, which a read that is half done would keep busy."""
        if self._pipe:
            self._pipe.close()
        if isinstance(self._portions, Generator):
            self._portions.close()

    # From server to server.

    def pipe(self, open_pipe: OpenPipe, *, any_order: bool) -> Pipe | None:
        if self._next_query and self._portions is None and (not self._pipe or self._pipe.is_done):
            query, chosen = self._next_query
            self._next_query = next(self._queries, None)
            self._pipe = open_pipe(self._original.snapshot.connection, query)
            if self._pipe:
                self._pipe.names = self._names
                self._pipe.wanted = chosen
                self._pipe.part_bytes = PART_BYTES if self._in_parts else None
        return self._pipe if self._portions is None else None

    def fetched(self, rows: int) -> None:
        assert self._pipe
        self.is_done = self._pipe.is_done and self._next_query is None

    # Through Python.

    def batches(self) -> Iterator[Batch]:
        if self._pipe and self._pipe.has_begun:  # it has failed, and its snapshot with it
            return
        if self._portions is None:
            self._portions = self._read()
        types = dict(self._shape.columns)
        source_columns = SourceColumns(types=types, key=tuple(map(str.lower, self._shape.key)))
        most = max(PART_BYTES // feeds.PORTION_BYTES, 1) if self._in_parts else None
        count = 0
        for portion in islice(self._portions, most):
            count += 1
            yield Batch(self._names, self._with_nested_in_utc(portion), source_columns)
        self.is_done = count != most

    def _with_nested_in_utc(self, portion: Columns) -> Columns:
        """Instants inside other values may be stored as text, which must not follow a session."""
        hashes, *columns = portion
        for place, kind in enumerate(self._shape.columns.values()):
            if kind.parts and kind.contains(Family.INSTANT):
                columns[place] = [nested.in_utc(value, kind) for value in columns[place]]
        return [hashes, *columns]

    def _read(self) -> Iterator[Columns]:
        original = self._original
        portions = original.portions(self._wanted)
        if original.snapshot.is_shared:  # its connection is needed to write them
            return original.spooled(portions).portions()
        return portions

    # The way past a value that the target cannot hold.

    def way_out(self, column: str = "") -> str:
        """Advise a query that has this column as text. A query has no primary key either."""
        original = self._original
        table = original.table
        snapshot = original.snapshot
        as_text = {
            name: f"{snapshot.as_text(name, self._shape.columns[copied])} AS {snapshot.quote(name)}"
            for name, copied in original.names.items()
            if copied.lower() == column.lower()
        }
        if not isinstance(table.origin, Relation):
            wanted = next(iter(as_text.values()), "another value")
            return f"Mend the value in the source, or have the query give {wanted}."
        selected = [as_text.get(name) or snapshot.quote(name) for name in original.all_columns]
        query = f"SELECT {', '.join(selected)} FROM {snapshot.table_sql(table.origin)}"
        query = verbatim.for_people(snapshot.connection.dialect, query)
        name = table.name.name
        words = ["*", "--exclude", str(table.origin), "--query", name, query]
        return (
            "Mend the value in the source, or mirror a query in place of the table. In Python "
            f"that is a mapping from {name!r} to the query among tables=, and beside all other "
            f"tables the command takes: {shlex.join(words)}"
        )

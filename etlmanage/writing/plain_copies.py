"""Plain copies: blocks that do nothing with source and target but `write(table, read())`."""

from __future__ import annotations

from etlmanage.sources.base import Copy, Reading
from etlmanage.targets.table_names import Keys, TableName


class Copies:
    """Watches whether one attempt's block is a plain copy that has the source's primary key."""

    def __init__(self, reading: Reading, keys: Keys) -> None:
        self._reading = reading
        self._keys = keys
        self._tables: set[str] = set()
        self._key: tuple[str, ...] = ()
        self._has_done_more = False

    def key_in(self, table: TableName, copy: Copy | None) -> tuple[str, ...]:
        """The source's primary key, if it tells these rows apart in that table too. Else empty."""
        if copy is None:
            return ()
        table_key = self._keys.get(table, copy.key)
        is_same_key = {column.lower() for column in table_key} == set(copy.key)
        return copy.key if is_same_key else ()

    def has_written(self, table: TableName) -> bool:
        return str(table).lower() in self._tables

    def note_write(self, table: TableName, copy: Copy | None) -> None:
        """Note a call of `write()`. `copy` is None unless it was given the rows of `read()`."""
        self._key = self.key_in(table, copy)
        if not self._key or self.has_written(table):
            self.note_other_use()
        self._tables.add(str(table).lower())

    def note_other_use(self) -> None:
        """Note that the block has used the target in some other way."""
        self._has_done_more = True

    @property
    def may_be_plain(self) -> bool:
        """Whether the block has done nothing so far that rules out a plain copy."""
        return not self._has_done_more

    @property
    def tables(self) -> tuple[str, ...]:
        """The tables that the block has copied to, once it has ended. Empty if it did more."""
        is_plain = self.may_be_plain and self._reading.uses == len(self._tables)
        return tuple(sorted(self._tables)) if is_plain else ()

    @property
    def key(self) -> tuple[str, ...]:
        """The source's primary key, once the block has ended. Empty if it was no plain copy."""
        return self._key if self.tables else ()

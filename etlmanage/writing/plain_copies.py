"""Plain copies: blocks that do nothing with source and target but `write(table, read())`."""

from __future__ import annotations

from etlmanage.sources.base import Copy, Reading
from etlmanage.targets.base import Keys, TableName


class Copies:
    """Watches one attempt's block, to tell whether etlmanage knows which row is which."""

    def __init__(self, reading: Reading, keys: Keys) -> None:
        self._reading, self._keys = reading, keys
        self._tables: set[str] = set()
        self._key: tuple[str, ...] = ()
        self._has_done_more = False

    def key_in(self, table: TableName, copy: Copy | None) -> tuple[str, ...]:
        """The source's primary key, if it tells these rows apart in that table too."""
        if copy is None:
            return ()
        declared = self._keys.get(table, copy.key)
        return copy.key if set(map(str.lower, declared)) == set(copy.key) else ()

    def has_written(self, table: TableName) -> bool:
        return str(table).lower() in self._tables

    def note_write(self, table: TableName, copy: Copy | None) -> None:
        name, self._key = str(table).lower(), self.key_in(table, copy)
        if not self._key or name in self._tables:
            self.note_other_use()
        self._tables.add(name)

    def note_other_use(self) -> None:
        """The block has used the target in some other way."""
        self._has_done_more = True

    @property
    def may_be_plain(self) -> bool:
        """While the block is still running."""
        return not self._has_done_more

    @property
    def tables(self) -> tuple[str, ...]:
        """Once the block has ended: those that it copied to. Empty if it did anything else."""
        is_plain = self.may_be_plain and self._reading.uses == len(self._tables)
        return tuple(sorted(self._tables)) if is_plain else ()

    @property
    def key(self) -> tuple[str, ...]:
        return self._key if self.tables else ()

"""A table in `keys=` on a server without scratch tables, whose keys are looked up from Python."""

from __future__ import annotations

from collections.abc import Sequence

from etlmanage.servers.portable.inserts import PortableInserter, Row
from etlmanage.servers.portable.keys import Key, KeyedRows
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.keys.refusals import require_key_columns


class UnstagedTable:
    """A destination with its key. Making one checks that an index keeps the key unique."""

    def __init__(self, destination: Destination, key: Sequence[str]) -> None:
        assert isinstance(destination.inserter, PortableInserter)
        self.destination = destination
        self.name = destination.name
        self.key = destination.unique_key(key)
        self.rows = KeyedRows(destination.inserter, self.key, destination.id_name)

    def keys_of(self, columns: Sequence[str], rows: Sequence[Row]) -> list[Key]:
        """Take the key out of each of these rows, whose values are those of `columns`."""
        require_key_columns(self.name, self.key, columns)
        places = [columns.index(name) for name in self.key]
        return [self.rows.key_of(row[place] for place in places) for row in rows]

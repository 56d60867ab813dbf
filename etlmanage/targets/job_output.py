"""Where a job writes, and how it takes that back."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import field
from typing import Any

from etlmanage.model.frozen import frozen
from etlmanage.model.records import Clearing
from etlmanage.targets.base import Target
from etlmanage.targets.table_names import Keys, TableName


@frozen
class Output:
    """Where a job writes, and how it takes that back."""

    target: Target
    tables: tuple[TableName, ...] = ()
    keys: Keys = field(default_factory=dict)
    """The key of each of `tables` that has one."""
    transient: tuple[TableName, ...] = ()
    """The `tables` from which other programs delete rows."""
    cleanup: Callable[[Any], object] | None = None
    upserts: bool = False
    is_mirror: bool = False
    """Whether each attempt compares its table with the source, so that nothing is ever cleared."""

    @property
    def clearing(self) -> Clearing:
        if self.cleanup:
            return Clearing.CLEANUP
        if self.tables:
            return Clearing.TABLES
        return Clearing.UPSERTS if self.upserts else Clearing.NONE

    @property
    def overwrites(self) -> bool:
        """Whether a row may be loaded twice without harm."""
        is_every_table_keyed = bool(self.keys) and len(self.keys) == len(self.tables)
        return self.upserts or is_every_table_keyed

    @property
    def declared(self) -> dict[str, Any]:
        """What commands need to know about the job while it is not running."""
        keys = {str(table): key for table, key in self.keys.items()}
        return {
            "clearing": self.clearing,
            "upserts": self.upserts,
            "tables": ", ".join(map(str, self.tables)) or None,
            "table_keys": json.dumps(keys) if keys else None,
            "transient": ", ".join(map(str, self.transient)) or None,
            "target": self.target.name,
            "expect_seconds": None,
        }

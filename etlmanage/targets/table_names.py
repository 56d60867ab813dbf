"""How a job names the tables of its target, and their keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class TableName(NamedTuple):
    """A table of the target, as `tables=` or `keys=` names it."""

    schema: str | None
    name: str

    @classmethod
    def parse(cls, text: str) -> TableName:
        schema, _, name = text.rpartition(".")
        return cls(schema or None, name)

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


Keys = Mapping[TableName, tuple[str, ...]]
"""By table, the columns of its key."""

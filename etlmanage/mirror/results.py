"""What a call has done to each table, and whom it tells on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from etlmanage.model.frozen import frozen


@frozen
class Mirrored:
    """What a run has done to one table."""

    rows: int
    """How many rows the table has now."""
    inserted: int = 0
    deleted: int = 0
    """A row that has changed is counted as deleted and as inserted."""
    ddl: Sequence[str] = ()
    """The statements that have made or changed the table."""
    is_new: bool = False
    """Whether the table has just been created."""
    is_gone: bool = False
    """Whether the source no longer has the table, so that it was left as it was."""


class Watcher(Protocol):
    """Is told how far a call has got."""

    def begins(self, names: Sequence[str]) -> None:
        """These tables have been chosen."""

    def works_on(self, name: str, rows: int = 0) -> None:
        """It is at this table, and has just written so many more rows."""

    def is_done_with(self, name: str, outcome: Mirrored | BaseException) -> None:
        """This is what has become of the table."""


class Unwatched(Watcher):
    def begins(self, names: Sequence[str]) -> None:
        return

    def works_on(self, name: str, rows: int = 0) -> None:
        return

    def is_done_with(self, name: str, outcome: Mirrored | BaseException) -> None:
        return

"""What a kind of target must do. tests/targets/test_conformance.py states it as tests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime

from etlmanage.errors import UsageError
from etlmanage.model.frozen import frozen
from etlmanage.model.places import Place
from etlmanage.model.records import IncrementRecord, Label, Receipt
from etlmanage.targets.base_write import Assignment, Write
from etlmanage.targets.table_names import Keys, TableName

TAKEOVER_WAIT = 10.0
"""Seconds that an attempt waits for locks which a frozen predecessor may hold."""


class Unreadable(Exception):
    """The job's role may not read a table, or the table has no `increment_id`."""


@frozen
class Promises:
    """What a target can do. The runtime asks these, and never which kind it is."""

    receipts: bool = True
    """Output commits with a receipt, which says what was done and shuts older attempts out."""
    checkpoints: bool = True
    """Each commit of a write takes effect at once."""


@frozen
class Survey:
    """What a start reads of the receipts, at one moment."""

    receipts: dict[int, Receipt]
    newest: Receipt | None
    """The receipt of the job's attempt with the highest epoch."""
    highest_increment: int
    set_back: Collection[int] = ()
    """Further increments, of any age, that the target may have lost. `receipts` has theirs too."""


class Target(ABC):
    """A place for output. It keeps the receipts, by which it shuts older attempts out.

    It belongs to one control database, and is sent to worker processes by pickle. A `wait` bounds
    the seconds spent on a lock.
    """

    name: str | None
    """It goes on record and into messages, so it has no password."""
    file: str | None = None
    """The real path, if it is one file that allows one writer at a time."""
    promises = Promises()

    def __str__(self) -> str:
        return f"the target {self.name}"

    @abstractmethod
    def write(self, assignment: Assignment) -> Write: ...

    @abstractmethod
    def take_over(self, blank: Receipt, record: IncrementRecord, wait: float | None) -> Receipt:
        """Raise the receipt's epoch to that of `blank`, which is stored if there is none.

        From then on no older attempt can commit. Returns the receipt as it is.
        """

    def owner(self, control_guid: str, wait: float | None = None) -> str:
        """Return the guid of the control database that owns the target.

        A target without an owner is given to `control_guid`.
        """
        raise NotImplementedError

    def receipts(self, ids: Collection[int], wait: float | None = None) -> dict[int, Receipt]:
        raise NotImplementedError

    def families(self) -> set[str]:
        """Name the jobs that have receipts. A source's first run asks, and `reconcile --all`."""
        return set()

    def receipts_of(self, family: str) -> list[Receipt]:
        """Read the receipts of a job and its steps, under all work items, oldest first."""
        raise NotImplementedError

    def survey(
        self, family: str, work_item: str | None, ids: Collection[int], wait: float | None = None
    ) -> Survey:
        """Read what a start needs, with the receipts of `ids`.

        Its cost must not grow with the history.
        """
        raise NotImplementedError

    def highest_id(self, wait: float | None = None) -> int:
        """Find the highest number in any receipt that came from the control database's counter."""
        raise NotImplementedError

    def adopt(self, control_guid: str, family: str, work_items: Iterable[str | None]) -> None:
        """Give the target, and the receipts of these work items, to another control database."""
        raise NotImplementedError

    def relabel(self, labels: Mapping[int, Label], wait: float | None = None) -> None:
        """Give these receipts new names, all or none."""
        raise NotImplementedError

    def place(self) -> Place | None:
        return None

    def is_indexed(self, table: TableName) -> bool | None:
        """Whether `find_holder` is cheap there. None if the table is not there."""
        return True

    def find_holder(self, table: TableName, ids: Sequence[int]) -> int | None:
        """Find one of these increments that has rows in the table. Raises Unreadable."""
        rows = self.rows_by_increment(table, min(ids), max(ids))
        return next((id for id in ids if rows.get(id)), None)

    def rows_by_increment(self, table: TableName, low: int, high: int) -> Mapping[int, int]:
        """Count the rows of each increment from `low` to `high`, inclusive. Raises Unreadable."""
        raise Unreadable

    def has_rows(self, table: TableName) -> bool:
        """Whether a table that is not indexed has any row. Raises Unreadable."""
        raise Unreadable

    def has_table(self, table: TableName) -> bool:
        return self.is_indexed(table) is not None

    def has_made(self, table: TableName) -> bool:
        """Whether a plain copy has made that table, and no user has put another in its place."""
        return False

    def has_foreign_rows(self, table: TableName) -> bool:
        """Whether the table has rows that no increment has written, and no replay would clear."""
        return False

    def is_elsewhere(self, table: TableName, ids: Sequence[int]) -> bool:
        """Whether these increments have rows in another table that the name may also mean."""
        return False

    def require_exists(self) -> None:
        """Raise NotFound if using the target would make a new, empty one."""

    def for_tables(self, tables: tuple[TableName, ...], transient: Collection[TableName]) -> Target:
        """Bind the target to a job's tables, for a kind whose tables each keep receipts."""
        return self

    def check_tables(self, tables: tuple[TableName, ...], keys: Keys) -> None:
        """Raise UsageError if a job cannot declare these. Called again after `survey`."""
        if keys:
            raise UsageError(f"{self} cannot update rows in place. Use tables=, not keys=.")

    def is_same(self, other: Target) -> bool:
        return self.name is not None and self.name == other.name

    def share(self, clock: Callable[[], datetime]) -> SharedTarget:
        """Return the target as an atomic job uses it. `clock` is the control database's."""
        raise UsageError(f"Increments cannot share one transaction in {self}. Pass atomic=False.")

    def uncommitted(self) -> Mapping[int, IncrementRecord]:
        """Return the increments that this job's writes see as done, and others do not yet."""
        return {}

    def snapshot_time(self) -> datetime | None:
        """Return a time, by the control database's clock, before the writes' snapshot was taken.

        None if they do not read from a snapshot.
        """
        return None


class SharedTarget(Target):
    """One transaction for all of its writes, whose own commits only add their receipts to it."""

    promises = Promises(checkpoints=False)

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

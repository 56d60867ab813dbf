"""What a kind of target must do. tests/targets/test_conformance.py states it as tests."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from etlmanage.errors import DatabaseError, Locked, ReplayRefused, Superseded, UsageError
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.model.frozen import frozen
from etlmanage.model.places import Place
from etlmanage.model.records import Clearing, IncrementRecord, Label, Receipt
from etlmanage.model.rows_taken import RowsTakenById
from etlmanage.secrets.error_text import describe
from etlmanage.values.rows.feeds import Feed

TAKEOVER_WAIT = 10.0
"""Seconds that an attempt waits for locks which a frozen predecessor may hold."""

RowCounts = Mapping[str, int]
"""An increment's rows, by table."""

MayTake = Callable[[set[int]], Collection[int]]
"""Given a batch of increments that hold the same keys, returns those that may be overwritten."""

MayAdd = Callable[[set[int | None]], None]
"""Given the `increment_id` of all rows with the same keys, raises ReplayRefused to forbid it."""

Key = tuple[Any, ...]
"""The values of a row's key, as the target has given them."""

MOST_NEW_KEYS = 20_000
"""How many of the keys that replays add are kept in memory."""


class Choose(Protocol):
    """Chooses whose rows `delete_missing` deletes.

    The target calls the methods in this order, the first two with batches of rising ids.
    """

    new_keys: list[Key]
    """Keys that replays have added. They count as present."""

    def count(self, rows: Mapping[int, int]) -> None:
        """Note how many rows each increment has in the table."""

    def among(self, missing: Mapping[int, int], *, has_new_keys: bool) -> list[int]:
        """Choose among these increments, given how many rows of each are missing.

        `has_new_keys` says whether the table was found to have all `new_keys`.
        """

    def confirm(self, *, is_list_empty: bool) -> None:
        """Raise if the chosen rows may not be deleted."""


class Unreadable(Exception):
    """The job's role may not read a table, or that has no `increment_id`."""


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


@frozen
class Written:
    """What one call has done to a table."""

    rows: int
    added: int = 0
    """How many more rows the increment has there now."""
    taken: RowsTakenById = field(default_factory=RowsTakenById)
    """By other increment, the rows that it has lost, and of which generation."""
    yielded_to: Collection[int] = ()
    """Later increments, whose rows were left as they are."""
    new_keys: Sequence[Key] | None = None
    """In a replay or mending, the keys that the increment did not have. None if too many."""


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


@frozen
class Assignment:
    """The attempt that a write is for."""

    record: IncrementRecord
    ledger: RunLedger
    tables: tuple[TableName, ...] = ()
    keys: Keys = field(default_factory=dict)
    input_table: TableName | None = None
    """The table that holds the attempt's input, and that clearing leaves alone."""
    has_receipt: bool = False
    lock_wait: float | None = None
    """Set where a run that was declared dead may still hold locks."""


class Write(ABC):
    """The work of one attempt, from one commit to the next. It takes no lock until it is used."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.was_used = False

    @abstractmethod
    def commit(self, receipt: Receipt) -> None:
        """Commit the work so far together with the receipt. Raises Superseded for an old epoch."""

    def begin(self) -> None:
        """Wait for whatever a commit would wait for. It is called before each commit."""

    def go_on(self) -> None:
        """Begin the next transaction after a commit, on the connection that the script holds."""

    def put(self, table: TableName, feed: Feed, declared: Any, may_take: MayTake) -> Written:
        """Add the rows under the increment's id. `declared` is the script's `Table`, or None."""
        raise NotImplementedError

    def add_lacking(
        self, table: TableName, feed: Feed, declared: Any, key: Sequence[str], may_add: MayAdd
    ) -> Written:
        """Add only the rows whose `key` the increment lacks, to a table that is not in `keys=`.

        `may_add` is called before any is added. `rows` counts all of the feed, `added` the new.
        """
        raise ReplayRefused("this kind of target cannot look rows up by their key")

    def nullable_columns(self, table: TableName) -> Collection[str]:
        """Name the columns that take NULL. Only a target that updates rows in place is asked."""
        return ()

    def delete_missing(
        self, table: TableName, present: Feed, declared: Any, choose: Choose
    ) -> Written:
        """Delete the chosen rows whose key is not `present`. For a target that takes `keys`."""
        raise NotImplementedError

    def clear(self, *, required: bool, in_place: bool = False) -> RowCounts:
        """Delete the increment's rows, as part of the next commit. Returns how many there were.

        With `required`, an earlier attempt has committed. Else a table need not be there yet.
        With `in_place`, the rows of tables with a key stay until `end_in_place`.
        """
        return {}

    def begin_mending(self) -> None:
        """Prepare for a mending, in place of `clear`. Every row stays, and `count_rows` works."""

    def remember_keys(self, tables: Collection[TableName], key: Sequence[str]) -> None:
        """Note the keys of the increment's rows before `clear`, for `count_forgotten`.

        A target that cannot do this cheaply need not.
        """

    def count_forgotten(self) -> RowCounts:
        """Count, by table, the remembered keys that the increment no longer has."""
        return {}

    def committed_early(self) -> bool:
        """Whether an earlier attempt has committed output that its receipt does not cover.

        The next commit forgets that, so the caller clears first.
        """
        return False

    def end_in_place(self, *, delete: bool) -> int:
        """Count, and perhaps delete, the rows that stayed and were not written again."""
        return 0

    def count_rows(self) -> RowCounts:
        """Count the increment's rows as they are now, in each place that `clear` has named."""
        return {}

    def wrote_by_hand(self) -> bool:
        """Whether the script may have written otherwise than by `put`, since the write began."""
        return False

    def look_at(self, table: TableName) -> tuple[int | None, bool]:
        """Count the increment's rows there if that is cheap, and say whether the table has any."""
        return None, False

    def roll_back(self) -> None:
        """Drop the work since the last commit, and go on."""

    def close(self) -> None:
        """Drop the work since the last commit, and let go of the target."""

    def close_if_idle(self) -> bool:
        """Let go of the target until the next use, unless that could lose work."""
        return not self.is_dirty()

    def is_dirty(self) -> bool:
        """Whether a rollback may lose work. True when that is not known."""
        return True

    def has_output(self) -> bool:
        """Whether anything was written since the last commit. True when that is not known."""
        return self.is_dirty()

    def mark(self) -> object:
        """Return a value that stands for all writes so far, to be given to `wrote_since`."""
        return None

    def wrote_since(self, mark: object) -> bool:
        """Whether anything was written since `mark` was taken. False when that is not known."""
        return False

    def connection(self) -> Any:
        """Return what the script gets as its `connection`."""
        raise UsageError("This job has no connection. Pass a database as target= to job_instance.")

    @contextmanager
    def undoable(self) -> Iterator[None]:
        """Undo the writes of the block if it raises."""
        had_work = self.is_dirty()
        try:
            yield
        except Exception as error:
            if had_work:
                raise DatabaseError(
                    "A write failed, and the target has no savepoints with which to undo it alone."
                ) from error
            self.roll_back()
            raise

    def explain(self, error: BaseException) -> BaseException:
        """Return the script's error or, if the target caused it, one that says how."""
        return error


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
        """Name the jobs that have receipts. Only a source's first run asks."""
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
        """Whether `holder` is cheap there. None if the table is not there."""
        return True

    def holder(self, table: TableName, ids: Sequence[int]) -> int | None:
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

    def has_foreign_rows(self, table: TableName) -> bool:
        """Whether the table has rows that no increment has written, and no replay would clear."""
        return False

    def is_elsewhere(self, table: TableName, ids: Sequence[int]) -> bool:
        """Whether these increments have rows in another table that the name may also mean."""
        return False

    def require_there(self) -> None:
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

    def sees_until(self) -> datetime | None:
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


def taken_over(record: IncrementRecord) -> Superseded:
    return Superseded(
        f"Increment {record.id} of {record.job} was taken over after instance {record.instance_id} "
        "had been declared dead, so this attempt committed nothing more. Let this process end."
    )


def locked_by_dead(record: IncrementRecord, error: BaseException) -> Locked:
    return Locked(
        f"Increment {record.id} of {record.job} cannot be taken over: a process that was declared "
        "dead may be frozen and still hold locks in the target. End that process or its database "
        f"session (etlmanage list shows its host and pid), then run again. {describe(error)}"
    )

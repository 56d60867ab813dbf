"""What the write of one attempt must do, in any kind of target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Any, Protocol

from etlmanage.errors import DatabaseError, Locked, ReplayRefused, Superseded, UsageError
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, Receipt
from etlmanage.model.rows_taken import RowsTakenById
from etlmanage.secrets.error_text import describe
from etlmanage.targets.table_names import Keys, TableName
from etlmanage.values.rows.feeds import Feed
from etlmanage.values.rules import WriteRules
from etlmanage.values.types import ColumnType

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


class DeletionChooser(Protocol):
    """Chooses whose rows `delete_missing` deletes.

    The target calls the methods in this order, the first two with batches of rising ids.
    """

    new_keys: list[Key]
    """Keys that replays have added. They count as present."""

    def note_rows(self, rows: Mapping[int, int]) -> None:
        """Note how many rows each increment has in the table."""

    def choose_holders(self, missing: Mapping[int, int], *, has_new_keys: bool) -> list[int]:
        """Choose among these increments, given how many rows of each are missing.

        `has_new_keys` says whether the table was found to have all `new_keys`.
        """

    def confirm(self, *, is_list_empty: bool) -> None:
        """Raise if the chosen rows may not be deleted."""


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


class NotToBeCreated(Exception):
    """Says why a plain copy does not create a table that is not there, and what to do."""


@frozen
class CopiedTable:
    """What a target may need to know about the rows of a plain copy."""

    server: str
    """The name of the source's server."""
    columns: Sequence[str]
    primary_key: Sequence[str]
    read_types: Callable[[], Mapping[str, ColumnType]]
    """Asks the source for the type of each column."""
    before_creating: Callable[[bool], None]
    """Told whether a plain copy has made the table before, it may raise NotToBeCreated."""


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

    def begin_next(self) -> None:
        """Begin the next transaction after a commit, on the connection that the script holds."""

    def prepare_copy(self, table: TableName, copied: CopiedTable, rules: WriteRules) -> WriteRules:
        """Make or widen the table of a plain copy, before `put`. Returns the rules for its rows."""
        return rules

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
        self, table: TableName, present: Feed, declared: Any, choose: DeletionChooser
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

    def count_if_cheap(self, table: TableName) -> tuple[int | None, bool]:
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

    def write_marker(self) -> object:
        """Return a value that stands for all writes so far, to be given to `wrote_since`."""
        return None

    def wrote_since(self, marker: object) -> bool:
        """Whether anything was written since that `write_marker`. False when that is not known."""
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

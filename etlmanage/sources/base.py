"""What a kind of source must say about itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from sqlalchemy import Connection

from etlmanage.errors import SourceError
from etlmanage.ledger import former_names, sources
from etlmanage.ledger.redo.replays import Due
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.model.evidence import Evidence
from etlmanage.model.limits import checked_name
from etlmanage.model.records import IncrementRecord, Piece, Progress, SourceKind, SourceRecord
from etlmanage.targets.base import Output, RowCounts, TableName, Write
from etlmanage.values.rules import Zone


class Run(Protocol):
    """What a source may ask of the run that uses it."""

    ledger: RunLedger
    output: Output
    concurrent: bool

    def failed(self, name: str, error: BaseException) -> None: ...
    def lock_wait(self) -> float | None: ...


@dataclass(kw_only=True)
class Copy:
    """Rows of `read()` that are the tracked table's own, with some or all of its columns."""

    columns: Sequence[str]
    is_whole: bool
    """Whether it has whichever columns the table has."""
    primary_key: Sequence[str]
    may_overlap: bool
    """Whether other windows may read the same rows, as with a `lookback`."""
    gone: Sequence[str] = ()
    """Columns that earlier copies had. A check fills this in."""

    @property
    def key(self) -> tuple[str, ...]:
        """The primary key in lower case, if the rows have it."""
        key = set(map(str.lower, self.primary_key))
        return tuple(sorted(key)) if key <= set(map(str.lower, self.columns)) else ()


class Reading:
    """One attempt's hold on its input. Each kind adds what the script's increment shows."""

    input_table: TableName | None = None
    """Set if the input lies in the target, where clearing must leave it alone."""
    uses = 0
    """How often the script has asked for rows of the source, or for a connection to it."""

    def prepare(self, write: Write) -> None:
        """Called on entry. What it writes commits at once."""

    def verify(self, *, final: bool) -> None:
        """Called before each commit. Raises if the input has changed meanwhile."""

    def verify_replay(self, before: RowCounts, after: RowCounts) -> None:
        """Raises ReplayRefused if the input does not explain the change in the target."""

    def evidence(self) -> dict[str, Any]:
        """Fields of `Evidence` that describe the input. Asked before the script reads it."""
        return {}

    def rows_gone(self, last: IncrementRecord, evidence: Evidence) -> int:
        """How many rows of its last load the input is known to have lost. `evidence` is new."""
        return last.rows_gone(evidence.source_rows)

    def copy_in(self, rows: object) -> Copy | None:
        """What these rows are, if they come from this attempt's `read()` and nothing was done."""
        return None

    def zones(self) -> list[Zone]:
        """Those that the times of its input may be meant in."""
        return []

    def add_nulls(self, rows: object, columns: Sequence[str]) -> None:
        """Give the rows of a copy these further columns, with NULL in them."""

    def require_replayable(self, others: list[IncrementRecord]) -> None:
        """Raises ReplayRefused if one of these, of the same job, could not be loaded again."""

    def first_position(self, progress: Progress) -> Any:
        """The position until the script has made a checkpoint."""
        return progress.chunk_items or None

    def close(self) -> None:
        """Called once or more when the attempt is over."""


class Source:
    """Says what is pending. The constructor checks arguments and touches no database."""

    kind: ClassVar[SourceKind]
    is_sequence: ClassVar[bool] = False
    """Each new piece follows from the one before, so a lost race makes the rest stale."""

    follows = True
    """Whether an increment is done again when its input changes."""
    has_queued = False
    """Set by a check that has queued a replay."""
    must_wait = False
    """Set by a check, if this run is to hand out nothing new."""
    start: Any = None
    """For windows, the script's."""
    record: SourceRecord

    def __init__(self, name: str) -> None:
        self.name = checked_name(name, "A source's name")
        self.tracked_by: str | None = None
        """The source's identity, such as a column. If it changes, the ledger no longer applies."""

    def look(self, run: Run) -> None:
        """Check the source itself, before anything about it goes on record."""

    def find(self, run: Run) -> SourceRecord:
        """Its record, which is made if there is none."""
        me = run.ledger

        def open_source(connection: Connection) -> SourceRecord:
            if told := former_names.successor(connection, *self.former_keys(me.job.id)):
                raise SourceError(f"{told} Use that name in the script.")
            settings = {"tracked_by": self.tracked_by}
            return sources.create(connection, me.job.id, self.name, self.kind, **settings)

        record = me.read(sources.find, me.job.id, self.name) or me.write(open_source)
        # `check` reports a missing input only while the script still asks for it.
        if record.kind is SourceKind.UPSTREAM or record.missing_folder:
            me.commit("ask", lambda db: sources.change(db, record.id, asked_by=me.id))
        return record

    def former_keys(self, job_id: int) -> list[str]:
        """Where to look whether this name was given up."""
        return [former_names.source_key(job_id, self.name)]

    def attach(self, run: Run, record: SourceRecord) -> None:
        """Take this as its record. Raises SourceError if that is of another kind or column."""
        self.record = record
        if self.record.kind is not self.kind:
            raise self.changed(run, f"by {self.record.kind}", f"by {self.kind}")
        if self.record.tracked_by != self.tracked_by:
            if self.record.tracked_by and self.tracked_by:
                raise self.changed(run, f"by {self.record.tracked_by}", f"by {self.tracked_by}")
            if self.tracked_by:
                self.change(run, tracked_by=self.tracked_by)

    def open(self, run: Run) -> None:
        """Find out how far the source can be loaded. Hands nothing out."""

    def keep(self, run: Run, **values: Any) -> None:
        """As `change`, unless the record says so already."""
        if any(getattr(self.record, name) != value for name, value in values.items()):
            self.change(run, **values)

    def change(self, run: Run, **values: Any) -> None:
        """Update the source's row, and `record` with it."""

        def change_source(connection: Connection) -> SourceRecord:
            sources.change(connection, self.record.id, **values, asked_by=run.ledger.id)
            return sources.get(connection, self.record.id)

        self.record = run.ledger.write_if_alive(change_source)

    def changed(self, run: Run, before: str, now: str) -> SourceError:
        return SourceError(
            f"Source {self.name!r} of {run.ledger.job.label} was tracked {before} and is now "
            f"asked for {now}, so its ledger says nothing about what is loaded. Undo the change, "
            f"or start over: etlmanage reset {run.ledger.job.with_source(self.name)}"
        )

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        """What has never been handed out, in order. Writes nothing."""
        raise NotImplementedError

    def count_new(self, run: Run) -> int:
        return sum(1 for _ in self.new_pieces(run))

    def complete(self, run: Run, piece: Piece) -> Piece | None:
        """A new piece as it is claimed; None if it must wait for a later run."""
        return piece

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        """Called in the transaction that claims a new piece. False if another instance has it."""
        return True

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        """The increments of another source of this kind that had input which this has ahead."""
        return []

    def count_as_before(self, old: SourceRecord, records: list[IncrementRecord]) -> dict[int, int]:
        """By id, the rows that these increments have now, if this is still the source of `old`."""
        return {}

    def due(self, run: Run, waiting: list[IncrementRecord]) -> list[Due]:
        """Increments to be loaded again or retracted. `waiting` are open. Writes nothing."""
        return []

    def unfinished(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        """Those of the open increments that one run may take."""
        return records

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        """The piece of an open increment as it is now; None if it must wait for a later run."""
        return record.piece

    def begin_look(self) -> None:
        """Called before each `len`, `pending` and iteration."""

    def begin_pass(self, run: Run) -> None:
        """Called after that when an iteration starts, which unlike the others may write."""

    def describe(self, piece: Piece) -> dict[str, Any]:
        """The fields of `Pending` that this kind of source fills."""
        return {}

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return Reading()

    def for_worker(self) -> Source:
        """A copy on which `reading` works, and that can be pickled for another process."""
        return self

"""The base classes of every kind of source: a `Source`, and a `Reading` for each attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Protocol

from sqlalchemy import Connection

from etlmanage.errors import SourceError
from etlmanage.ledger import former_names, sources
from etlmanage.ledger.redo.replays import Due
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.model.evidence import Evidence
from etlmanage.model.limits import checked_name
from etlmanage.model.records import IncrementRecord, Piece, Progress, SourceKind, SourceRecord
from etlmanage.targets.base_write import RowCounts, Write
from etlmanage.targets.job_output import Output
from etlmanage.targets.table_names import TableName
from etlmanage.values.rules import Zone
from etlmanage.values.types import ColumnType


class Run(Protocol):
    """What a source may ask of the run that uses it."""

    ledger: RunLedger
    output: Output
    concurrent: bool

    def note_failure(self, name: str, error: BaseException) -> None: ...
    def lock_wait(self) -> float | None: ...


@dataclass(kw_only=True)
class Copy:
    """Describes rows of `read()` that are the tracked table's own, with some or all columns."""

    columns: Sequence[str]
    is_whole: bool
    """Whether the rows have all columns of the table, whichever those are at the time."""
    primary_key: Sequence[str]
    may_overlap: bool
    """Whether other windows may read the same rows, as with a `lookback`."""
    server: str
    """The name of the source's server."""
    read_types: Callable[[], Mapping[str, ColumnType]]
    """Asks the source for the type of each column."""
    dropped_columns: Sequence[str] = ()
    """Columns that earlier copies had, and this one lacks. A check fills this in."""

    @property
    def key(self) -> tuple[str, ...]:
        """The primary key in lower case, or nothing if the rows lack a part of it."""
        key = {name.lower() for name in self.primary_key}
        columns = {name.lower() for name in self.columns}
        return tuple(sorted(key)) if key <= columns else ()


class Reading:
    """One attempt's access to its input. Each kind adds what the script's increment shows."""

    input_table: TableName | None = None
    """Set if the input lies in the target, where clearing must leave it alone."""
    uses = 0
    """How often the script has asked for rows of the source, or for a connection to it."""

    def output(self, of_job: Output) -> Output:
        """Where the attempt writes. Only a mirror has tables that its job does not declare."""
        return of_job

    def prepare(self, write: Write) -> None:
        """Get the input ready, as the block is entered. What this writes commits at once."""

    def verify(self, *, final: bool) -> None:
        """Raise if the input has changed while it was read. Called before each commit."""

    def verify_replay(self, before: RowCounts, after: RowCounts) -> None:
        """Raise ReplayRefused if the input does not explain the change in the target."""

    def evidence(self) -> dict[str, Any]:
        """The fields of `Evidence` that describe the input. Asked before the script reads it."""
        return {}

    def rows_gone(self, last: IncrementRecord, evidence: Evidence) -> int:
        """How many rows the input is known to have lost since its last load.

        `evidence` is that of the present attempt.
        """
        return last.rows_gone(evidence.source_rows)

    def describe_copy(self, rows: object) -> Copy | None:
        """Describe these rows, if they are an unchanged copy from this attempt's `read()`."""
        return None

    def zones(self) -> list[Zone]:
        """The time zones that the input's times may be meant in."""
        return []

    def add_nulls(self, rows: object, columns: Sequence[str]) -> None:
        """Give the rows of a copy these further columns, with NULL in them."""

    def require_replayable(self, others: list[IncrementRecord]) -> None:
        """Raise ReplayRefused if one of these increments of the job could not be loaded again."""

    def first_position(self, progress: Progress) -> Any:
        """The `position` that the script sees until it has made a checkpoint."""
        return progress.chunk_items or None

    def close(self) -> None:
        """Release the input when the attempt is over. May be called more than once."""


class Source:
    """A named input of a job, which says what is pending.

    The constructor checks arguments and touches no database. A run then calls `check_source`,
    `find_record`, `attach` and `open`, in that order, before it asks for pieces.
    """

    kind: ClassVar[SourceKind]
    is_sequence: ClassVar[bool] = False
    """Whether each new piece follows from the one before, so a lost race makes the rest stale."""

    follows = True
    """Whether an increment is done again when its input changes."""
    has_queued = False
    """Set by a check that has queued a replay."""
    must_wait = False
    """Set by a check, if this run is to hand out nothing new."""
    start: Any = None
    """For windows, the start that the script gives."""
    record: SourceRecord
    """The source's row in the control database, from `attach` on."""

    def __init__(self, name: str) -> None:
        self.name = checked_name(name, "A source's name")
        self.tracked_by: str | None = None
        """The source's identity, such as a column. If it changes, the ledger no longer applies."""

    # Opening.

    def check_source(self, run: Run) -> None:
        """Check the source itself, before anything about it goes on record."""

    def find_record(self, run: Run) -> SourceRecord:
        """Fetch the source's record, and make one if there is none."""
        ledger = run.ledger
        job_id = ledger.job.id

        def open_source(connection: Connection) -> SourceRecord:
            if renamed := former_names.rename_message(connection, *self.former_keys(job_id)):
                raise SourceError(f"{renamed} Use that name in the script.")
            return sources.create(
                connection, job_id, self.name, self.kind, tracked_by=self.tracked_by
            )

        return ledger.read(sources.find, job_id, self.name) or ledger.write(open_source)

    def former_keys(self, job_id: int) -> list[str]:
        """The keys under which `former_names` would say that this source has been renamed."""
        return [former_names.source_key(job_id, self.name)]

    def attach(self, run: Run, record: SourceRecord) -> None:
        """Take this as the source's record. Raises SourceError for another kind or column."""
        self.record = record
        if record.kind is not self.kind:
            raise self.tracking_error(run, before=f"by {record.kind}", now=f"by {self.kind}")
        if not self.tracked_by or record.tracked_by == self.tracked_by:
            return
        if record.tracked_by:
            raise self.tracking_error(
                run, before=f"by {record.tracked_by}", now=f"by {self.tracked_by}"
            )
        self.change(run, tracked_by=self.tracked_by)

    def tracking_error(self, run: Run, *, before: str, now: str) -> SourceError:
        """The error for a script that tracks the source in another way than its ledger does."""
        job = run.ledger.job
        return SourceError(
            f"Source {self.name!r} of {job.label} was tracked {before} and is now "
            f"asked for {now}, so its ledger says nothing about what is loaded. Undo the change, "
            f"or start over: etlmanage reset {job.arguments_with_source(self.name)}"
        )

    def open(self, run: Run) -> None:
        """Find out how far the source can be loaded. Hands nothing out."""

    # The source's row in the control database.

    def differs_from_record(self, values: Mapping[str, Any]) -> bool:
        return any(getattr(self.record, name) != value for name, value in values.items())

    def change_if_different(self, run: Run, **values: Any) -> None:
        """Update the source's row, unless it has these values already."""
        if self.differs_from_record(values):
            self.change(run, **values)

    def change(self, run: Run, **values: Any) -> None:
        """Update the source's row, and `record` with it."""

        def change_source(connection: Connection) -> SourceRecord:
            sources.change(connection, self.record.id, **values, asked_by=run.ledger.id)
            return sources.get(connection, self.record.id)

        self.record = run.ledger.write_if_alive(change_source)

    # Its as-of time.

    def limit_as_of(self, run: Run, moment: datetime | None) -> None:
        """Say that the input itself is complete only up to this moment. None if that is unknown.

        Call it before the input is read. A later time on record is set back at once.
        """
        run.ledger.looks.limit(self.record.id, moment)
        stored = self.record.as_of
        if stored and (moment is None or moment < stored):
            self.change(run, as_of=moment)

    def as_of_run(self, run: Run) -> int | None:
        """The run at whose start the source had no more than what has been handed out by now.

        Asked after the last of `new_pieces`. None if something was held back.
        """
        return run.ledger.looks.job_run_id

    # What is pending.

    def forget_pending(self) -> None:
        """Forget what was pending before. Called before each `len`, `pending` and iteration."""

    def begin_pass(self, run: Run) -> None:
        """Prepare to hand increments out. Only an iteration calls this, and only it may write."""

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        """The pieces that have never been handed out, in order. Writes nothing."""
        raise NotImplementedError

    def count_new(self, run: Run) -> int:
        return sum(1 for _ in self.new_pieces(run))

    def due(self, run: Run, waiting: list[IncrementRecord]) -> list[Due]:
        """The increments that are to be loaded again or retracted. Writes nothing.

        `waiting` are the source's open increments.
        """
        return []

    def unfinished(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        """Choose, from the open increments, those that one run may take."""
        return records

    def describe(self, piece: Piece) -> dict[str, Any]:
        """The fields of `Pending` that this kind of source fills."""
        return {}

    # Claiming and reading an increment.

    def complete_piece(self, run: Run, piece: Piece) -> Piece | None:
        """Fill in a new piece just before it is claimed. None if it must wait for a later run."""
        return piece

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        """Reserve a new piece, in the transaction that claims it. False if another run has it."""
        return True

    def current_piece(self, run: Run, record: IncrementRecord) -> Piece | None:
        """The piece of an open increment as it is now. None if it must wait for a later run."""
        return record.piece

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return Reading()

    def for_worker(self) -> Source:
        """A copy on which `reading` works, and that can be pickled for another process."""
        return self

    # Comparing it with the ledger of another source.

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        """The ids of the increments of `other` whose input this source is about to load too.

        `other` is of the same kind.
        """
        return []

    def count_as_before(self, old: SourceRecord, records: list[IncrementRecord]) -> dict[int, int]:
        """Count, by id, the rows that these increments of `old` have in the source now.

        Empty unless this source still reads what `old` did.
        """
        return {}

"""What a kind of source must say about itself."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any, ClassVar, Generic, TypeVar

from sqlalchemy import Connection

from etlmanage.errors import SourceError
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Action, IncrementRecord, Piece, SourceKind, SourceRecord
from etlmanage.store import sources
from etlmanage.values import checked_name

Held = TypeVar("Held", bound=Increment)


@dataclass(frozen=True, kw_only=True)
class Pending:
    """An increment that is left to load. A new one has no `id` yet."""

    id: int | None = None
    is_replay: bool = False
    start: date | int | None = None
    end: date | int | None = None
    key: Any = None
    path: Any = None


@dataclass(frozen=True, kw_only=True)
class Due:
    """A finished increment whose input has changed since."""

    record: IncrementRecord
    reason: str
    action: Action = Action.REPLAY
    allow_shrink: bool = False
    upstream_seen: int | None = None


class Source(Generic[Held]):
    """The constructor checks arguments and touches no database."""

    kind: ClassVar[SourceKind]
    is_sequence: ClassVar[bool] = False
    """Each new piece follows from the one before, so a lost race makes the rest stale."""

    record: SourceRecord

    def __init__(self, name: str) -> None:
        self.name = checked_name(name, "A source's name")
        self.tracked_by: str | None = None
        """What the ledger is only right for: a column, an upstream job. It may never change."""

    def open(self, run: Run) -> None:
        """Put the source on record, or check it against the record. Hands nothing out."""
        me = run.instance

        def work(connection: Connection) -> SourceRecord:
            record = sources.create(
                connection, me.job.id, self.name, self.kind, tracked_by=self.tracked_by
            )
            # `check` reports a missing input only while the script still asks for it.
            if record.kind is SourceKind.UPSTREAM or record.missing_folder:
                sources.change(connection, record.id, asked_by=me.id)
            return record

        self.record = me.write(work)
        if self.record.kind is not self.kind:
            raise self.changed(run, f"by {self.record.kind}", f"by {self.kind}")
        if self.record.tracked_by != self.tracked_by:
            if self.record.tracked_by and self.tracked_by:
                raise self.changed(run, f"by {self.record.tracked_by}", f"by {self.tracked_by}")
            if self.tracked_by:
                self.change(run, tracked_by=self.tracked_by)

    def change(self, run: Run, **values: Any) -> None:
        """Update the source's row, and `record` with it."""

        def work(connection: Connection) -> SourceRecord:
            run.instance.hold(connection)
            sources.change(connection, self.record.id, **values, asked_by=run.instance.id)
            return sources.get(connection, self.record.id)

        self.record = run.instance.write(work)

    def changed(self, run: Run, before: str, now: str) -> SourceError:
        return SourceError(
            f"Source {self.name!r} of {run.instance.job.label} was tracked {before} and is now "
            f"asked for {now}, so its ledger says nothing about what is loaded. Undo the change, "
            "or start afresh under a new source name, from a point past what the target already "
            "holds."
        )

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        """What has never been handed out, in order. Writes nothing."""
        raise NotImplementedError

    def complete(self, piece: Piece) -> Piece | None:
        """A new piece as it is claimed; None if it must wait for a later run."""
        return piece

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        """Called in the transaction that claims a new piece. False if another instance has it."""
        return True

    def due(self, run: Run) -> list[Due]:
        """Finished increments to be loaded again. Writes nothing."""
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

    def increment(self, run: Run, claim: Claim) -> Held:
        raise NotImplementedError

    def for_worker(self) -> Source[Held]:
        """A copy on which `increment` works, and that can be pickled for another process."""
        return self

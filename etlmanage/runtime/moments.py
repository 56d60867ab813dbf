"""The moments at which a run calls its checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Concatenate, Protocol

from sqlalchemy import Connection

from etlmanage.db import Database
from etlmanage.ledger.ledger import P
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, Piece, SourceRecord
from etlmanage.sources.base import Source
from etlmanage.writing.moments import WriteMoments


@frozen
class EditedRows:
    """The rows of a mirrored table whose values are not the source's."""

    rows: int
    names: Sequence[str]
    """The keys of the first few."""


class Moments(WriteMoments):
    """One method for each moment. A check overrides those that it needs, and may raise at any.

    They are in the order of a run, with the moments of a write coming after `before_replay`.
    """

    def before_recovery(self, *, has_receipts: bool) -> None:
        """A job with a target has started, and has not touched the target yet."""

    def after_recovery(self) -> None:
        """The ledger and the target's receipts agree."""

    def before_work(self) -> None:
        """A job is about to enter the script's block."""

    def before_opening(self, source: Source) -> None:
        """The source has its record, and nothing has been asked of it that depends on that."""

    def before_loading(self, source: Source) -> None:
        """The source is open. This comes again each time that the script iterates over it."""

    def before_redoing(self, source: Source, records: Sequence[IncrementRecord]) -> None:
        """These finished increments are queued or stale. A check may withdraw a queued one."""

    def before_claim(self, source: Source, piece: Piece, record: IncrementRecord | None) -> None:
        """This piece is about to be handed out. `record` is None if it is new."""

    def before_replay(self, record: IncrementRecord, source_rows: int | None) -> None:
        """A window is about to be loaded again, and the source has this many rows in it."""

    def after_refusal(self, record: IncrementRecord, refusal: BaseException) -> None:
        """A replay was rolled back and withdrawn: it was refused, or its one try has failed."""

    def after_loading(self, source: Source) -> None:
        """Once in a run, when the source's new increments have been handed out."""

    def before_mirroring(self, database: Database, sources: Sequence[SourceRecord]) -> None:
        """These tables, which the job has mirrored before, are about to be read from there."""

    def after_looking(self, source: SourceRecord, dropped_columns: Sequence[str] | None) -> None:
        """A mirrored table lacks these columns in the source. None means that the table is gone."""

    def after_comparing(self, source: SourceRecord, edited: EditedRows) -> None:
        """The values of a mirrored table have been compared for `verify`, or all replaced."""

    def before_end(self, source: Source) -> None:
        """The script has left its block, and has used this source."""

    def with_success(self, connection: Connection) -> None:
        """Inside the commit that records the run's success. It must not raise."""


class Checked(Protocol):
    """A run, for code that needs nothing of it but its checks."""

    def run_checks(
        self, moment: Callable[Concatenate[Moments, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None: ...

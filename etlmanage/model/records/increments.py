"""The record of an increment, and its parts."""

from __future__ import annotations

from dataclasses import field
from datetime import datetime
from typing import Any

from etlmanage.model.encoding import decode, key_text
from etlmanage.model.evidence import NO_EVIDENCE, Evidence
from etlmanage.model.frozen import frozen
from etlmanage.model.masks import MASK
from etlmanage.model.records.counts import Counts, SourceCounts, WithStandardCounts
from etlmanage.model.records.sources import Bound
from etlmanage.model.records.words import Action, Cause, IncrementStatus, Move


@frozen
class Piece:
    """Which part of a source an increment is. A kind of source fills only its own fields."""

    start: Bound | None = None
    end: Bound | None = None
    item_key: str | None = None
    item_json: str | None = None
    key_hash: str | None = None
    key_version: int = 0
    file_path: str | None = None
    path_hash: str | None = None
    file_size: int | None = None
    file_stamp: str | None = None
    content_hash: str | None = None
    upstream_id: int | None = None
    upstream_generation: int | None = None
    scope_id: int | None = None
    params_hash: str | None = None
    stem: tuple[datetime, datetime] | None = field(default=None, compare=False)
    """For a consumer that waits: the window that its input stems from. Never read back."""
    last_row: str | None = field(default=None, compare=False)
    """The `LastRow` as of its claim, on the way to its `Evidence`. Never read back."""

    @property
    def key(self) -> Any:
        """The item's key, as the script gave it."""
        return self.item_key if self.item_json is None else decode(self.item_json)

    def same_content(self, other: Piece) -> bool:
        """Whether work done on `other` still holds for this piece."""
        return (
            self.content_hash == other.content_hash
            and self.upstream_generation == other.upstream_generation
        )


@frozen
class Progress:
    """How far an increment got, as of a commit."""

    position: str | None = None
    chunk_items: int = 0
    chunk_digest: str | None = None
    chunk_prelude: bool = False
    result: str | None = None
    counts: Counts = field(default_factory=dict)
    evidence: Evidence = NO_EVIDENCE

    @property
    def is_checkpoint(self) -> bool:
        return self.position is not None or self.chunk_items > 0


@frozen
class IncrementRecord(SourceCounts, WithStandardCounts):
    """One line of the ledger."""

    id: int
    job_id: int
    source_id: int | None
    piece: Piece
    epoch: int
    family_id: int = 0
    job: str = ""
    work_item: str | None = None
    source: str | None = None
    status: IncrementStatus = IncrementStatus.RUNNING
    action: Action = Action.LOAD
    instance_id: int | None = None
    attempts: int = 1
    shrink_generation: int = 0
    queued_epoch: int = 0
    prior_status: IncrementStatus | None = None
    allow_shrink: bool = False
    keep_rows: bool = False
    retracted: bool = False
    in_doubt: bool = False
    contested: bool = False
    stale: Cause | None = None
    """Why it must be done again, until its job's next run queues that."""
    cause: Cause | None = None
    ended_at: datetime | None = None
    receipted_at: datetime | None = None
    reason: str | None = None
    message: str | None = None
    progress: Progress = Progress()
    tried_rows: int | None = None
    """The count at which a recount last queued it."""
    rows_lost: int = 0

    @property
    def rows_taken(self) -> int:
        """How many rows other increments have taken from its latest load."""
        latest_load = max(self.generation, 1)
        return self.rows_lost if self.lost_generation == latest_load else 0

    @property
    def is_asked_for(self) -> bool:
        """Whether it waits for a replay that a person has queued."""
        return self.is_open and self.action is Action.REPLAY and self.cause is None

    @property
    def is_mending(self) -> bool:
        return self.action is Action.REPLAY and self.cause in (Cause.MEND, Cause.MEND_AGAIN)

    @property
    def is_for_late_rows(self) -> bool:
        """Whether its latest replay is one that the recount has queued."""
        return self.action is Action.REPLAY and self.cause in (Cause.MEND, Cause.GROWN)

    @property
    def may_have_output(self) -> bool:
        if self.status is IncrementStatus.SKIPPED and self.retracted:
            return False
        return bool(self.attempts)

    @property
    def counts(self) -> Counts:
        return self.progress.counts

    @property
    def start(self) -> Any:
        """For a window, a time in UTC or an offset; else None."""
        return self.piece.start

    @property
    def end(self) -> Any:
        return self.piece.end

    @property
    def item_key(self) -> str | None:
        """The key as text, with any secret in it. `piece.item_key` is fit to show."""
        shown_key = self.piece.item_key
        if shown_key and MASK in shown_key:
            return key_text(self.piece.key, "A key")
        return shown_key

    @property
    def label(self) -> str:
        """How messages name it."""
        if self.start is not None:
            return f"increment {self.id} ({self.start} to {self.end})"
        if self.piece.item_key:
            return f"increment {self.id} ({self.piece.item_key})"
        return f"increment {self.id}"

    @property
    def is_open(self) -> bool:
        """Whether an attempt could claim it now."""
        return self.status in Move.CLAIM.from_statuses

    @property
    def is_loading(self) -> bool:
        """Whether its first load has yet to finish."""
        is_unfinished = self.is_open or self.status in Move.FINISH.from_statuses
        return self.action is Action.LOAD and is_unfinished

    @property
    def is_closed(self) -> bool:
        """Whether it is done or skipped."""
        return self.status in Move.CONFIRM.from_statuses

    @property
    def is_finished_step(self) -> bool:
        """Whether it is done and has a result. A step with a source has none, and runs again."""
        return self.status is IncrementStatus.DONE and self.progress.result is not None

    @property
    def is_settled_step(self) -> bool:
        """Whether a resumed run leaves it out: it is finished, or an operator has skipped it."""
        is_skipped = self.status is IncrementStatus.SKIPPED and not self.retracted
        return is_skipped or self.is_finished_step

    @property
    def is_abandoned(self) -> bool:
        """Whether it waits to be cleared of a first load that never finished."""
        waits_for_clearing = (
            self.action is Action.RETRACT and self.status != IncrementStatus.SKIPPED
        )
        return waits_for_clearing and not self.queued_epoch


@frozen
class RedoRequest:
    """A replay or retraction that is asked for."""

    action: Action = Action.REPLAY
    reason: str | None
    cause: Cause | None = None
    allow_shrink: bool = False
    keep_rows: bool = False
    upstream_seen: int | None = None

"""What the control database keeps, as plain values, and the allowed changes of status."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import field
from datetime import datetime, timedelta
from enum import Enum
from typing import Any, NamedTuple

from etlmanage.model.encoding import decode, key_text
from etlmanage.model.evidence import NONE, Evidence
from etlmanage.model.frozen import frozen
from etlmanage.model.masks import MASK

Bound = datetime | int
"""One end of a window: an aware time, or an offset."""

Counts = Mapping[str, int]
STANDARD_COUNTS = ("input", "output", "updated", "rejected", "deleted")
DEAD_CODE = 999
UNKNOWN_WORK = "unknown"
"""A `tokens_hash` that no run has, so that none resumes its instance without a person's word."""


class Word(str, Enum):
    """Stored as its text, and equal to it."""

    __str__ = str.__str__


class InstanceStatus(Word):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    DEAD = "dead"
    ROLLED_BACK = "rolled_back"


class IncrementStatus(Word):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    QUEUED = "queued"
    SKIPPED = "skipped"


class Action(Word):
    """What the next attempt at an increment does, or the last one did."""

    LOAD = "load"
    REPLAY = "replay"
    RETRACT = "retract"


class Cause(Word):
    """Why an increment was queued without anyone having asked for it."""

    FOLLOWS = "follows"  # an earlier one is replayed, and the job upserts
    ENCLOSES = "encloses"  # one of its steps is replayed
    RESTORED = "restored"
    REPLACED = "replaced"  # its file was
    MEND = "mend"  # the source has more rows in its window, and only those are added
    GROWN = "grown"  # the same, and `replay_late=` asks for a replay
    MEND_AGAIN = "mend_again"  # a restore of the target has undone its mending
    UPSTREAM = "upstream"  # its upstream increment was loaded again, or retracted
    RESET = "reset"  # its source was
    LOST_ROWS = "lost_rows"  # its input has, to a later increment or a deletion
    AWAITED = "awaited"  # a window that it has waited for was loaded again
    UNCOVERED = "uncovered"  # a row is gone that had overwritten one of its own


class SourceKind(Word):
    TIME = "time"
    OFFSET = "offset"
    FILES = "files"
    ITEMS = "items"
    UPSTREAM = "upstream"
    UNMARKED = "unmarked"
    CURSOR = "cursor"


class Clearing(Word):
    """How a job takes an increment's output back."""

    NONE = "none"
    TABLES = "tables"
    CLEANUP = "cleanup"
    UPSERTS = "upserts"


class Move(Enum):
    """Every change of an increment's status, with the statuses that it may start from."""

    CLAIM = ("claim", "queued", "failed")
    HAND_OVER = ("hand over", "running")  # from a job to its worker
    CHECKPOINT = ("checkpoint", "running")
    FINISH = ("finish", "running")  # to done or skipped
    FAIL = ("fail", "running")
    RELEASE = ("release", "running")  # handed out and never entered: to queued
    SETTLE = ("settle", "running", "done", "failed", "queued", "skipped")  # as the receipt says
    CONFIRM = ("confirm", "done", "skipped")  # the target has heard of an operator's skip
    REOPEN = ("reopen", "done", "skipped", "queued", "failed")  # the target has lost it
    QUEUE = ("queue", "done", "skipped", "queued", "failed")
    CANCEL = ("cancel", "queued", "failed")  # a replay: back to what it was
    SKIP = ("skip", "queued", "failed")

    @property
    def starts(self) -> tuple[str, ...]:
        return tuple(self.value[1:])


@frozen
class JobRecord:
    """A job and work item, or a step of one, with what its last run declared."""

    id: int
    name: str
    shown_name: str | None
    """Set where the name holds a secret."""
    work_item: str | None
    owner_id: int | None
    clearing: Clearing
    upserts: bool
    tables: str | None
    table_keys: str | None
    """JSON: the key's columns, by table."""
    transient: str | None
    target: str | None
    places: str | None
    watches: str | None
    relabel: str | None
    """JSON: the jobs whose receipts its next run must give their new names."""
    was_renamed: bool
    verify: bool
    verify_begun: bool
    is_from_release: bool
    """Its ledger was begun by version 0.1.0, which took no counts."""
    expect_seconds: int | None
    retired_at: datetime | None

    @property
    def family_id(self) -> int:
        """The job that a step belongs to; a job's own id."""
        return self.owner_id or self.id

    @property
    def table_names(self) -> list[str]:
        return self.tables.split(", ") if self.tables else []

    @property
    def keyed_tables(self) -> list[str]:
        return list(json.loads(self.table_keys or "{}"))

    @property
    def unkeyed_tables(self) -> list[str]:
        return [name for name in self.table_names if name not in self.keyed_tables]

    @property
    def clears_to_replay(self) -> bool:
        """Whether a replay takes old output away, rather than only overwriting it."""
        return self.clearing is Clearing.CLEANUP or bool(self.unkeyed_tables)

    @property
    def shown(self) -> str:
        """The name as views and commands have it."""
        return self.shown_name or self.name

    @property
    def label(self) -> str:
        return job_label(self.shown, self.work_item)

    @property
    def arguments(self) -> str:
        """How a command names this job."""
        item = [] if self.work_item is None else ["--work-item", self.work_item]
        return shlex.join([self.shown, *item])

    def with_source(self, name: str | None) -> str:
        return self.arguments + ("" if name is None else f" --source {shlex.quote(name)}")


@frozen
class SourceRecord:
    """A named input. For windows, `start` to `frontier` is what has been handed out."""

    id: int
    job_id: int
    name: str
    kind: SourceKind
    tracked_by: str | None = None
    upstream_job: str | None = None
    upstream_work_item: str | None = None
    upstream_source: str | None = None
    timezone: str | None = None
    size: str | None = None
    start: Bound | None = None
    frontier: Bound | None = None
    end: Bound | None = None
    candidate_end: str | None = None
    candidate_waits_for: str | None = None
    held_by: str | None = None
    held_since: datetime | None = None
    missing_folder: str | None = None
    nearest_folder: str | None = None
    asked_by: int | None = None
    scan_from: int = 0
    address: str | None = None
    """Of its database, without secrets."""
    places: str | None = None
    script_start: str | None = None
    """The `start` that the script gave last."""
    row_filter: str | None = None
    """A digest of `where=`, which is empty without one. None until a run has said."""
    copies: str | None = None
    """JSON: by table, the key and the columns that a plain copy last wrote there."""
    uncompared: str | None = None
    """JSON: the columns that may change in the last loaded row, since an `accept`."""
    recount: str | None = None
    """A `RecountState`."""
    recount_percent: int | None = None
    reset: str | None = None
    """JSON: the options of a reset that waits for a run."""
    verify: str | None = None
    """JSON: the range, if any, of an audit that waits for a run."""
    verify_begun: bool = False
    """Whether a run is at that audit, or has died of it."""
    was_named: str | None = None
    """Set once it has been reset, and has left that name to its successor."""
    has_loaded: bool = False
    ignores_replays: bool = False
    wait_for: str | None = None
    """JSON: the names of jobs."""
    waits_for: str | None = None
    """Those that held it up in its last run, for people."""


@frozen
class SourceCounts:
    """What the ledger knows of a window's rows in the source, since its latest load."""

    generation: int = 0
    source_rows: int | None = None
    """At that load. None if it was not counted."""
    rows_kept: int = 0
    """Further rows that it stands for: kept from earlier loads, or late and accepted."""
    lowest_rows: int | None = None
    """Set once a recount has found fewer, or an `accept` has raised it."""
    lowest_with_moved: int | None = None
    """As `lowest_rows`, for each count together with the rows known to have moved by then."""
    lookback_us: int | None = None
    """With a `lookback`, the counts are of the stretch that no later window reads."""
    knows_keys: bool = False
    """Whether it is a plain copy that includes the source's primary key."""
    lost_generation: int = 0
    rows_moved: int = 0

    @property
    def lowest(self) -> int:
        return (self.source_rows or 0) if self.lowest_rows is None else self.lowest_rows

    @property
    def moved(self) -> int:
        """How many rows are known to have moved on to other windows."""
        return self.rows_moved if self.knows_keys and self.lost_generation == self.generation else 0

    @property
    def expected_rows(self) -> int | None:
        """With more than this it has grown. A move may also be what lowered the count."""
        if self.source_rows is None:
            return None
        return max(min(self.lowest, self.source_rows + self.rows_kept - self.moved), 0)

    def rows_gone(self, rows_now: int | None = None) -> int:
        """How many of its rows the source is known to have lost, whatever it has gained since."""
        if self.source_rows is None:
            return 0
        lowest = self.lowest if rows_now is None else min(self.lowest, rows_now)
        return max(self.source_rows + self.rows_kept - lowest, self.moved)


class RowBound(NamedTuple):
    """One end of `expect_rows`."""

    number: float
    is_multiple: bool = False


ExpectedRows = tuple[RowBound | None, RowBound | None]


def _count(name: str) -> Any:
    return property(lambda record: record.counts.get(name, 0))


class _Counted:
    count_input: int = _count("input")
    count_output: int = _count("output")
    count_updated: int = _count("updated")
    count_rejected: int = _count("rejected")
    count_deleted: int = _count("deleted")


@frozen
class Link:
    """What a child records about its parent."""

    id: int
    guid: str
    root_id: int
    root_guid: str


@frozen
class Ending:
    status: InstanceStatus
    code: int
    message: str | None = None
    traceback: str | None = None
    is_skip: bool = False
    """A success that an exception brought about, so work may have been cut short."""


@frozen
class InstanceRecord(_Counted):
    """One run of a job."""

    id: int
    guid: str
    job_id: int
    job: str
    work_item: str | None
    version: str | None
    status: InstanceStatus
    return_code: int | None
    message: str | None
    params: dict[str, Any]
    params_hash: str | None
    tokens_hash: str | None
    external_id: str | None
    host: str | None
    pid: int | None
    machine: str | None
    process_start: int | None
    parent_id: int | None
    root_id: int
    root_guid: str
    origin_id: int
    scope_id: int | None
    atomic_target: str | None
    resume_approved: bool
    resumed_by: int | None
    started_at: datetime
    ended_at: datetime | None
    open_since: datetime | None
    lease_expired: bool
    counts: Counts

    @property
    def duration(self) -> timedelta | None:
        return None if self.ended_at is None else self.ended_at - self.started_at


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
    """For a consumer that waits: the window that its input stems from. Only on its way in."""
    last_row: str | None = field(default=None, compare=False)
    """For its `Evidence`, as of its claim. Only on its way in."""

    @property
    def key(self) -> Any:
        """As the script gave it."""
        return self.item_key if self.item_json is None else decode(self.item_json)

    def same_content(self, other: Piece) -> bool:
        """Whether work done on `other` still holds for this piece."""
        return (self.content_hash, self.upstream_generation) == (
            other.content_hash,
            other.upstream_generation,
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
    evidence: Evidence = NONE

    @property
    def is_checkpoint(self) -> bool:
        return self.position is not None or self.chunk_items > 0


@frozen
class IncrementRecord(SourceCounts, _Counted):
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
        """By others, from its latest load."""
        return self.rows_lost * (self.lost_generation == max(self.generation, 1))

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
        if self.status is IncrementStatus.SKIPPED:
            return not self.retracted and bool(self.attempts)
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
        piece = self.piece
        return key_text(piece.key, "A key") if MASK in (piece.item_key or "") else piece.item_key

    @property
    def label(self) -> str:
        what = self.piece.item_key if self.start is None else f"{self.start} to {self.end}"
        return f"increment {self.id}" + (f" ({what})" if what else "")

    @property
    def is_open(self) -> bool:
        """Whether an attempt could claim it now."""
        return self.status in Move.CLAIM.starts

    @property
    def is_loading(self) -> bool:
        """Whether its first load has yet to finish."""
        return self.action is Action.LOAD and (self.is_open or self.status in Move.FINISH.starts)

    @property
    def is_closed(self) -> bool:
        return self.status in Move.CONFIRM.starts

    @property
    def is_finished_step(self) -> bool:
        """A step with a source stores no result, and runs again."""
        return self.status is IncrementStatus.DONE and self.progress.result is not None

    @property
    def is_settled_step(self) -> bool:
        """Whether a resumed run leaves it out: it is finished, or an operator has skipped it."""
        is_skipped = self.status is IncrementStatus.SKIPPED and not self.retracted
        return is_skipped or self.is_finished_step

    @property
    def is_abandoned(self) -> bool:
        """Whether it waits to be cleared of a first load that never finished."""
        return self.action is Action.RETRACT and self.status != "skipped" and not self.queued_epoch


@frozen
class Order:
    """A replay or retraction that is asked for."""

    action: Action = Action.REPLAY
    reason: str | None
    cause: Cause | None = None
    allow_shrink: bool = False
    keep_rows: bool = False
    upstream_seen: int | None = None


@frozen
class Label:
    """Whose a receipt is: all that is needed to rebuild the ledger from it."""

    control_guid: str
    family: str
    job: str
    work_item: str | None
    source: SourceRecord | None


@frozen
class Receipt:
    """What the target says about an increment.

    `epoch` is the newest attempt that may commit. `generation` counts the attempts that finished,
    the last of which ran at `finished_epoch` and left `outcome`.
    """

    increment_id: int
    epoch: int
    piece: Piece
    label: Label
    instance_id: int | None = None
    generation: int = 0
    finished_epoch: int = 0
    outcome: IncrementStatus | None = None
    retracted: bool = False
    shrink_generation: int = 0
    progress: Progress = Progress()


def job_label(name: str, work_item: str | None) -> str:
    return name if work_item is None else f"{name} [{work_item}]"


def upstream_name(job: str, work_item: str | None, source: str | None) -> str:
    """What a consumer's source is called."""
    return job_label(job, work_item) + ("" if source is None else f" ({source})")


def add_counts(*parts: Counts) -> dict[str, int]:
    total: dict[str, int] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total.get(name, 0) + value
    return total


def subtract_counts(whole: Counts, part: Counts) -> dict[str, int]:
    left = add_counts(whole, {name: -value for name, value in part.items()})
    return {name: value for name, value in left.items() if value}


def bound_text(bound: Bound) -> str:
    """A bound as exact text, as `range_start` and `range_end` show it."""
    return bound.isoformat() if isinstance(bound, datetime) else str(bound)

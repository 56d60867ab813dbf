"""The words that the control database stores, and the allowed changes of status."""

from __future__ import annotations

from enum import Enum


class Word(str, Enum):
    """An enum whose members are stored as their text, and are equal to it."""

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
    RESTORED = "restored"  # the target was restored to an earlier load of it
    REPLACED = "replaced"  # its file was replaced
    MEND = "mend"  # the source has more rows in its window, and only those are added
    GROWN = "grown"  # the same, and `replay_late=` asks for a replay
    MEND_AGAIN = "mend_again"  # a restore of the target has undone its mending
    UPSTREAM = "upstream"  # its upstream increment was loaded again, or retracted
    RESET = "reset"  # its source was reset
    LOST_ROWS = "lost_rows"  # its input has lost rows, to a later increment or a deletion
    AWAITED = "awaited"  # a window that it has waited for was loaded again
    UNCOVERED = "uncovered"  # a row is gone that had overwritten one of its own
    AFRESH = "afresh"  # a replay of its mirror was asked for, so it replaces all rows


class SourceKind(Word):
    TIME = "time"
    OFFSET = "offset"
    FILES = "files"
    ITEMS = "items"
    UPSTREAM = "upstream"
    UNMARKED = "unmarked"
    CURSOR = "cursor"
    MIRROR = "mirror"


class Clearing(Word):
    """How a job takes an increment's output back."""

    NONE = "none"
    TABLES = "tables"
    CLEANUP = "cleanup"
    UPSERTS = "upserts"


class Move(Enum):
    """Every change of an increment's status: its name, then the statuses it may start from."""

    CLAIM = ("claim", "queued", "failed")
    HAND_OVER = ("hand over", "running")  # from a job to its worker
    CHECKPOINT = ("checkpoint", "running")
    FINISH = ("finish", "running")  # to done or skipped
    FAIL = ("fail", "running")
    RELEASE = ("release", "running")  # never entered, or rolled back with others: to queued
    SETTLE = ("settle", "running", "done", "failed", "queued", "skipped")  # as the receipt says
    CONFIRM = ("confirm", "done", "skipped")  # the receipt now has an operator's skip
    REOPEN = ("reopen", "done", "skipped", "queued", "failed")  # the target has lost it
    QUEUE = ("queue", "done", "skipped", "queued", "failed")
    CANCEL = ("cancel", "queued", "failed")  # a replay: back to what it was
    SKIP = ("skip", "queued", "failed")

    @property
    def from_statuses(self) -> tuple[str, ...]:
        """The statuses that it may start from."""
        return tuple(self.value[1:])

"""How the ledger and a target's receipt differ about one increment.

A start raises on the differences or settles them, a consumer checks its input by them, and
`reconcile` applies them.
"""

from __future__ import annotations

from enum import Enum, auto

from etlmanage.model.records import IncrementRecord, Piece, Receipt


class Difference(Enum):
    NOT_IN_LEDGER = auto()
    OTHER_WORK = auto()  # the two mean different things by this id
    LATER_ATTEMPT = auto()  # the target knows an epoch that the ledger does not
    FINISH_UNHEARD = auto()  # an attempt finished, and did not live to tell the ledger
    CHECKPOINT_UNHEARD = auto()
    FINISH_LOST = auto()  # the target lacks the last finish that the ledger has


LEDGER_LOST = {Difference.NOT_IN_LEDGER, Difference.OTHER_WORK, Difference.LATER_ATTEMPT}
"""Only a control database that was lost or restored explains these."""

UNHEARD = {Difference.FINISH_UNHEARD, Difference.CHECKPOINT_UNHEARD}
"""Any kill may leave these, and the receipt then decides."""


def compare(
    record: IncrementRecord | None, receipt: Receipt | None, *, by_name: bool = True
) -> set[Difference]:
    """Without `by_name`, for the increment of a job that may not have relabelled its receipts."""
    if record is None:
        return {Difference.NOT_IN_LEDGER} if receipt else set()
    is_lost = not record.is_loading and (receipt.generation if receipt else 0) < record.generation
    if receipt is None:
        return {Difference.FINISH_LOST} if is_lost else set()
    label = receipt.label
    theirs = (label.job, label.work_item, label.source and label.source.name)
    is_named_alike = not by_name or theirs == (record.job, record.work_item, record.source)
    if not is_named_alike or _which(receipt.piece) != _which(record.piece):
        return {Difference.OTHER_WORK}
    is_ahead = receipt.generation > record.generation or (record.is_loading and receipt.outcome)
    has_moved_on = not is_ahead and record.is_loading and receipt.progress != record.progress
    found = {
        Difference.LATER_ATTEMPT: receipt.epoch > record.epoch,
        Difference.FINISH_UNHEARD: is_ahead,
        Difference.CHECKPOINT_UNHEARD: has_moved_on,
        Difference.FINISH_LOST: is_lost,
    }
    return {difference for difference, holds in found.items() if holds}


def _which(piece: Piece) -> tuple[object, ...]:
    return piece.start, piece.end, piece.key_hash, piece.key_version, piece.scope_id

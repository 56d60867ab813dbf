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
    FINISH_UNRECORDED = auto()  # an attempt finished, and died before the ledger recorded that
    CHECKPOINT_UNRECORDED = auto()  # the same for a checkpoint
    FINISH_LOST = auto()  # the target lacks the last finish that the ledger has


LEDGER_LOST = {Difference.NOT_IN_LEDGER, Difference.OTHER_WORK, Difference.LATER_ATTEMPT}
"""Only a control database that was lost or restored explains these."""

UNRECORDED = {Difference.FINISH_UNRECORDED, Difference.CHECKPOINT_UNRECORDED}
"""Any kill may leave these, and the receipt then decides."""


def compare(
    record: IncrementRecord | None, receipt: Receipt | None, *, by_name: bool = True
) -> set[Difference]:
    """Every way in which an increment's line in the ledger and its receipt differ.

    `by_name=False` ignores names, for a job that may not have relabelled its receipts.
    """
    if record is None:
        return {Difference.NOT_IN_LEDGER} if receipt else set()

    differences = set()
    finishes_in_target = receipt.generation if receipt else 0
    if not record.is_loading and finishes_in_target < record.generation:
        differences.add(Difference.FINISH_LOST)
    if receipt is None:
        return differences

    if by_name and not _is_named_alike(record, receipt):
        return {Difference.OTHER_WORK}
    if _identity(receipt.piece) != _identity(record.piece):
        return {Difference.OTHER_WORK}

    if receipt.epoch > record.epoch:
        differences.add(Difference.LATER_ATTEMPT)
    if receipt.generation > record.generation or (record.is_loading and receipt.outcome):
        differences.add(Difference.FINISH_UNRECORDED)
    elif record.is_loading and receipt.progress != record.progress:
        differences.add(Difference.CHECKPOINT_UNRECORDED)
    return differences


def _is_named_alike(record: IncrementRecord, receipt: Receipt) -> bool:
    label = receipt.label
    source_name = label.source.name if label.source else None
    return (label.job, label.work_item, source_name) == (
        record.job,
        record.work_item,
        record.source,
    )


def _identity(piece: Piece) -> tuple[object, ...]:
    """The fields that say which piece it is, and not what it holds."""
    return piece.start, piece.end, piece.key_hash, piece.key_version, piece.scope_id

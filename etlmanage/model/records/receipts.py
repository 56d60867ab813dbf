"""The record that a target keeps of an increment."""

from __future__ import annotations

from etlmanage.model.frozen import frozen
from etlmanage.model.records.increments import Piece, Progress
from etlmanage.model.records.sources import SourceRecord
from etlmanage.model.records.words import IncrementStatus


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

"""Receipts as files in a table's folder.

Delta keeps one integer for each writer, which commits with the rows. Each increment is such a
writer, and its integer, the token, names a file that was written before. Files are never changed,
and one that no commit names means nothing.
"""

from __future__ import annotations

import json
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from etlmanage.errors import DatabaseError
from etlmanage.ledger.rows import (
    piece_values,
    read_bound,
    read_receipt,
    read_was_named,
    receipt_progress,
)
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Receipt,
    SourceKind,
    SourceRecord,
    bound_text,
)
from etlmanage.targets.delta.store import OWN_FOLDER, Store, subfolder_for

_RANDOM_BITS = 32
"""A token is a serial number followed by this many random bits."""
_LAST_ATTEMPTS = 3


@frozen
class StoredReceipt:
    """A receipt as it was read from its file."""

    receipt: Receipt
    rows: int | None
    """How many the increment has left in the table. None where others may delete them."""
    token: int
    is_copy: bool
    """Whether it was written under another table's name."""


@frozen
class NewReceipt:
    """A receipt that is to be written."""

    receipt: Receipt
    rows: int | None
    """See `StoredReceipt.rows`."""
    replaces: StoredReceipt | None


def app_id(increment_id: int) -> str:
    """Name the increment as one of Delta's writers."""
    return f"etlmanage-{increment_id}"


class ReceiptFiles:
    """The files of one table's receipts, and the empty notes by which they are found.

    Under `TABLE/_etlmanage/` they lie at:

        receipts/.../INCREMENT/TOKEN.json
        jobs/JOB/WORK_ITEM/.../EPOCH-INCREMENT    a note of each attempt
        set_back/INCREMENT-EPOCH                  a note of each that a restore has undone
    """

    def __init__(self, store: Store, table: str) -> None:
        self._store = store
        self._table = table
        self._receipts_folder = f"{table}/{OWN_FOLDER}/receipts"
        self._jobs_folder = f"{table}/{OWN_FOLDER}/jobs"
        self._set_back_folder = f"{table}/{OWN_FOLDER}/set_back"

    def read(self, id: int, token: int) -> StoredReceipt:
        path = self._receipt_path(id, token)
        try:
            values = json.loads(self._store.read(path) or b"")
        except ValueError:
            raise DatabaseError(
                f"The receipt {self._store.root}/{path} is missing or damaged. Put it back from a "
                f"backup. A copy of a table needs its folder {OWN_FOLDER} too."
            ) from None
        return StoredReceipt(
            receipt=_from_json(values),
            rows=values["rows"],
            token=token,
            is_copy=values["table"] != self._table,
        )

    def write(self, new: NewReceipt) -> int:
        """Write the file for a receipt, and return its token."""
        receipt = new.receipt
        old = new.replaces
        token = _next_token(old)
        is_noted = old and old.receipt.epoch == receipt.epoch and old.receipt.label == receipt.label
        if not is_noted:
            self._note_attempt(receipt)
        text = json.dumps({**_to_json(receipt), "rows": new.rows, "table": self._table})
        self._store.write(self._receipt_path(receipt.increment_id, token), text)
        return token

    def note_set_back(self, receipt: Receipt) -> None:
        self._store.write(f"{self._set_back_folder}/{receipt.increment_id}-{receipt.epoch}", "\n")

    def forget_set_back(self, id: int, epoch: int) -> None:
        self._store.delete(f"{self._set_back_folder}/{id}-{epoch}")

    # What follows may also name increments that have never committed, or have been relabelled.

    def ids(self) -> Iterator[int]:
        """Yield the increments that have files, the highest first."""
        return (id for (id,) in self._store.numbered_names(self._receipts_folder))

    def ids_among(self, ids: Collection[int]) -> list[int]:
        """List those of these increments that have files."""
        wanted = {str(id) for id in ids}
        with_files = []
        for subfolder in {subfolder_for(id) for id in ids}:
            names = self._store.names(f"{self._receipts_folder}/{subfolder}")
            with_files += [int(name) for name in names if name in wanted]
        return with_files

    def ids_of(self, family: str) -> set[int]:
        """Collect the increments that a job has attempted, under any work item."""
        ids: set[int] = set()
        for folder in self._work_item_folders(digest(family)):
            ids.update(id for _, id in self._store.numbered_names(folder))
        return ids

    def attempts(self, family: str, work_item: str | None) -> Iterator[list[int]]:
        """Yield the epoch and the increment of each attempt, the newest first."""
        return self._store.numbered_names(self._attempts_folder(family, work_item))

    def set_back(self) -> Iterator[list[int]]:
        """Yield each increment that a restore or an overwrite has undone, and its epoch then."""
        return self._store.numbered_names(self._set_back_folder, depth=1)

    def latest_ids_of_each_job(self) -> Iterator[list[int]]:
        """Yield, for each job and work item, the increments of its last few attempts."""
        for folder in self._all_attempts_folders():
            yield [id for _, id in islice(self._store.numbered_names(folder), _LAST_ATTEMPTS)]

    def highest_epoch(self) -> int:
        highest = 0
        for folder in self._all_attempts_folders():
            if newest_attempt := next(self._store.numbered_names(folder), None):
                highest = max(highest, newest_attempt[0])
        return highest

    def _note_attempt(self, receipt: Receipt) -> None:
        folder = self._attempts_folder(receipt.label.family, receipt.label.work_item)
        name = f"{receipt.epoch}-{receipt.increment_id}"
        self._store.write(f"{folder}/{subfolder_for(receipt.epoch)}/{name}", "\n")

    def _attempts_folder(self, family: str, work_item: str | None) -> str:
        return f"{self._jobs_folder}/{digest(family)}/{digest(work_item)}"

    def _all_attempts_folders(self) -> Iterator[str]:
        for job_digest in self._store.names(self._jobs_folder):
            yield from self._work_item_folders(job_digest)

    def _work_item_folders(self, job_digest: str) -> list[str]:
        job_folder = f"{self._jobs_folder}/{job_digest}"
        return [f"{job_folder}/{name}" for name in self._store.names(job_folder)]

    def _receipt_path(self, id: int, token: int) -> str:
        return f"{self._receipts_folder}/{subfolder_for(id)}/{id}/{token}.json"


def _next_token(old: StoredReceipt | None) -> int:
    """Draw a token that is higher than the old one, and differs from that of a rival's file."""
    old_serial = old.token >> _RANDOM_BITS if old else 0
    return ((old_serial + 1) << _RANDOM_BITS) | secrets.randbits(_RANDOM_BITS)


def _to_json(receipt: Receipt) -> dict[str, Any]:
    label = receipt.label
    return {
        "increment_id": receipt.increment_id,
        "epoch": receipt.epoch,
        "instance_id": receipt.instance_id,
        "generation": receipt.generation,
        "finished_epoch": receipt.finished_epoch,
        "retracted": receipt.retracted,
        "shrink_generation": receipt.shrink_generation,
        "control_guid": label.control_guid,
        "family": label.family,
        "job": label.job,
        "work_item": label.work_item,
        **piece_values(receipt.piece),
        **receipt_progress(receipt),
        "outcome": receipt.outcome,
        "source": _source_to_json(label.source) if label.source else None,
    }


def _source_to_json(source: SourceRecord) -> dict[str, Any]:
    return {
        "name": source.name,
        "tracked_by": source.tracked_by,
        "timezone": source.timezone,
        "size": source.size,
        "kind": source.kind,
        "start": None if source.start is None else bound_text(source.start),
    }


def _from_json(values: dict[str, Any]) -> Receipt:
    row: Any = defaultdict(lambda: None, values)  # as a table's row, with NULL for what is left out
    return read_receipt(row, _source_from_json(row) if row["source"] else None)


def _source_from_json(row: Any) -> SourceRecord:
    source = row["source"]
    return SourceRecord(
        id=0,
        job_id=0,
        name=source["name"],
        kind=SourceKind(source["kind"]),
        start=read_bound(source["start"]),
        was_named=read_was_named(row, source["name"]),
        tracked_by=source["tracked_by"],
        timezone=source["timezone"],
        size=source["size"],
    )

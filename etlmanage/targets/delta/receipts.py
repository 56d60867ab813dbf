"""Receipts as files in a table's folder.

Delta keeps one integer for each writer, which commits with the rows. Each increment is such a
writer, and its integer, the token, names a file that was written before. Files are never changed,
and one that no commit names means nothing.
"""

from __future__ import annotations

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from etlmanage.errors import DatabaseError
from etlmanage.ledger.rows import (
    piece_values,
    read_bound,
    read_piece,
    read_progress,
    read_was_named,
    receipt_progress,
)
from etlmanage.model.encoding import digest
from etlmanage.model.records import (
    IncrementStatus,
    Label,
    Receipt,
    SourceKind,
    SourceRecord,
    bound_text,
)
from etlmanage.targets.delta.store import OURS, Store, shelf

_PLAIN = (
    *("increment_id", "epoch", "instance_id", "generation", "finished_epoch"),
    *("retracted", "shrink_generation"),
)
_LABEL = ("control_guid", "family", "job", "work_item")
_SOURCE = ("name", "tracked_by", "timezone", "size")


@dataclass(frozen=True)
class Filed:
    receipt: Receipt
    rows: int | None
    """How many the increment has left in the table. None where others may delete them."""
    token: int = 0
    is_copy: bool = False
    """Whether it was written under another table's name."""


def app_id(increment_id: int) -> str:
    return f"etlmanage-{increment_id}"


class ReceiptFiles:
    """Those of one table, with a note of each attempt under its job, by which they are found."""

    def __init__(self, store: Store, table: str) -> None:
        self._store, self._table, self._folder = store, table, f"{table}/{OURS}"

    def read(self, id: int, token: int) -> Filed:
        path = self._path(id, token)
        try:
            stored = json.loads(self._store.read(path) or b"")
        except ValueError:
            raise DatabaseError(
                f"The receipt {self._store.root}/{path} is missing or damaged. Put it back from a "
                f"backup. A copy of a table needs its folder {OURS} too."
            ) from None
        return Filed(_receipt(stored), stored["rows"], token, stored["table"] != self._table)

    def write(self, new: Receipt, rows: int | None, old: Filed | None) -> int:
        """Returns its token, which rises, and differs from that of a rival's file."""
        token = ((old.token >> 32) + 1 if old else 1) << 32 | secrets.randbits(32)
        if old is None or (old.receipt.epoch, old.receipt.label) != (new.epoch, new.label):
            job = self._job(new.label.family, new.label.work_item)
            self._store.write(f"{job}/{shelf(new.epoch)}/{new.epoch}-{new.increment_id}", "\n")
        text = json.dumps({**_values(new), "rows": rows, "table": self._table})
        self._store.write(self._path(new.increment_id, token), text)
        return token

    def note_set_back(self, of: Receipt) -> None:
        self._store.write(f"{self._folder}/set_back/{of.increment_id}-{of.epoch}", "\n")

    def forget_set_back(self, id: int, epoch: int) -> None:
        self._store.delete(f"{self._folder}/set_back/{id}-{epoch}")

    # What follows may also name increments that have never committed, or have been relabelled.

    def ids(self) -> Iterator[int]:
        """The highest first."""
        return (id for (id,) in self._store.descending(f"{self._folder}/receipts"))

    def among(self, ids: Iterable[int]) -> list[int]:
        wanted = {str(id): shelf(id) for id in ids}
        listed = (self._store.names(f"{self._folder}/receipts/{one}") for one in {*wanted.values()})
        return [int(name) for names in listed for name in names if name in wanted]

    def attempts(self, family: str, work_item: str | None) -> Iterator[list[int]]:
        """The epoch and increment of each, the newest first."""
        return self._store.descending(self._job(family, work_item))

    def set_back(self) -> Iterator[list[int]]:
        """The id of each that a restore or an overwrite has undone, and its epoch then."""
        return self._store.descending(f"{self._folder}/set_back", depth=1)

    def ids_of(self, family: str) -> set[int]:
        folder = f"{self._folder}/jobs/{digest(family)}"
        items = self._store.names(folder)
        return {id for item in items for _, id in self._store.descending(f"{folder}/{item}")}

    def of_each_job(self) -> Iterator[list[int]]:
        """For each job and work item, the increments of its last few attempts."""
        for folder in self._jobs():
            yield [id for _, id in islice(self._store.descending(folder), 3)]

    def _jobs(self) -> Iterator[str]:
        jobs, names = f"{self._folder}/jobs", self._store.names
        return (f"{jobs}/{job}/{item}" for job in names(jobs) for item in names(f"{jobs}/{job}"))

    def highest_epoch(self) -> int:
        return max((next(self._store.descending(one), [0])[0] for one in self._jobs()), default=0)

    def _job(self, family: str, work_item: str | None) -> str:
        return f"{self._folder}/jobs/{digest(family)}/{digest(work_item)}"

    def _path(self, id: int, token: int) -> str:
        return f"{self._folder}/receipts/{shelf(id)}/{id}/{token}.json"


def _values(of: Receipt) -> dict[str, Any]:
    source = of.label.source
    return {
        **{name: getattr(of, name) for name in _PLAIN},
        **{name: getattr(of.label, name) for name in _LABEL},
        **piece_values(of.piece),
        **receipt_progress(of),
        "outcome": of.outcome,
        "source": source
        and {
            **{name: getattr(source, name) for name in _SOURCE},
            "kind": source.kind,
            "start": None if source.start is None else bound_text(source.start),
        },
    }


def _receipt(stored: dict[str, Any]) -> Receipt:
    row: Any = defaultdict(lambda: None, stored)
    source = row["source"] and SourceRecord(
        id=0,
        job_id=0,
        kind=SourceKind(row["source"]["kind"]),
        start=read_bound(row["source"]["start"]),
        was_named=read_was_named(row, row["source"]["name"]),
        **{name: row["source"][name] for name in _SOURCE},
    )
    return Receipt(
        **{name: row[name] for name in _PLAIN},
        outcome=row["outcome"] and IncrementStatus(row["outcome"]),
        piece=read_piece(row),
        progress=read_progress(row),
        label=Label(**{name: row[name] for name in _LABEL}, source=source),
    )

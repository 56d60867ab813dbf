"""A restore or an overwrite changes a table's rows and leaves its receipts. This mends them.

Once they say what the table holds, a run sees a restored target as it does in any database.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from etlmanage.model.records import IncrementStatus, Receipt
from etlmanage.targets.delta.receipts import Filed
from etlmanage.targets.delta.store import OURS, Store

MENDED = "etlmanageMended"
"""In the commit that mends the receipts: the new value of `History.mended`."""


@dataclass(frozen=True)
class Rewrite:
    to: int | datetime | None = None
    """What a restore went back to. None for an overwrite, and where the log no longer tells."""


class History:
    """How far a table's log has been searched for rewrites. A file spares the next process that."""

    def __init__(self, store: Store, table: str, table_id: str, version: int) -> None:
        self._store, self._table, self._id = store, table, table_id
        self._path = f"{table}/{OURS}/checked.json"
        self.checked = -1
        """Up to this version, the receipts have followed every rewrite."""
        self.mended = 0
        """The last version in which that changed any."""
        with suppress(ValueError):
            id, checked, mended = json.loads(store.read(self._path) or b"")
            if id == table_id:
                self.checked, self.mended = min(checked, version), mended
        self._saved = self.checked

    def rewrites(self, version: int) -> list[Rewrite]:
        """Those up to `version` that the receipts have yet to follow, the last first."""
        found: list[Rewrite] = []
        for one in range(version, self.checked, -1):
            info = self._commit_info(one)
            if info is None:  # the log has been cleaned up from here back
                return [*found, Rewrite()]
            if MENDED in info:
                self.mended = int(info[MENDED])
                break
            found += filter(None, [_rewrite(info)])
        if not found:
            self.checked = version
        return found

    def save(self) -> None:
        """A slow process may put an older state back, which costs only a longer search."""
        if self.checked != self._saved:
            self._store.write(self._path, json.dumps([self._id, self.checked, self.mended]))
            self._saved = self.checked

    def _commit_info(self, version: int) -> dict[str, Any] | None:
        # DeltaTable.history() counts back from the latest version, which may move meanwhile.
        text = self._store.read(f"{self._table}/_delta_log/{version:020}.json")
        if text is None:
            return None
        actions = (json.loads(line) for line in text.splitlines() if b'"commitInfo"' in line)
        return next((one["commitInfo"] for one in actions if "commitInfo" in one), {})


def _rewrite(info: dict[str, Any]) -> Rewrite | None:
    operation, given = info.get("operation") or "", info.get("operationParameters") or {}
    if operation == "RESTORE":
        if str(given.get("version")).isdecimal():
            return Rewrite(int(given["version"]))
        if str(given.get("datetime")).isdecimal():
            return Rewrite(datetime.fromtimestamp(int(given["datetime"]) / 1000, timezone.utc))
        return Rewrite()
    is_whole = given.get("mode") == "Overwrite" and given.get("predicate") in (None, "[]")
    return Rewrite() if is_whole or "REPLACE TABLE" in operation else None


def true_receipt(now: Filed, then: Filed | None, rows: int) -> Receipt:
    """For an increment that has `rows` rows. `then` is its receipt in the version now restored.

    The epoch and the names stay, so that no older attempt can commit.
    """
    mine = now.receipt
    if then and then.rows in (None, rows):
        return replace(then.receipt, epoch=mine.epoch, label=mine.label)
    if mine.retracted and rows:  # so that reconcile retracts it again
        done = IncrementStatus.DONE
        return replace(mine, generation=mine.generation - 1, outcome=done, retracted=False)
    return Receipt(
        increment_id=mine.increment_id, epoch=mine.epoch, piece=mine.piece, label=mine.label
    )

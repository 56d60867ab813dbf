"""A restore or an overwrite changes a table's rows and leaves its receipts. This repairs them.

Once they say what the table holds, a run sees a restored target as it does in any database.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementStatus, Receipt
from etlmanage.targets.delta.receipts import StoredReceipt
from etlmanage.targets.delta.store import OWN_FOLDER, Store

REPAIRED = "etlmanageMended"
"""In the notes of the commit that repairs the receipts: the new `History.repaired_version`."""


@frozen
class Rewrite:
    """A restore or an overwrite of the whole table."""

    restored_to: int | datetime | None = None
    """A version or a time. None for an overwrite, and where the log no longer tells."""


class History:
    """How far a table's log has been searched for rewrites. A file spares the next process that."""

    def __init__(self, store: Store, table: str, *, table_id: str, version: int) -> None:
        self._store = store
        self._table = table
        self._table_id = table_id
        self._path = f"{table}/{OWN_FOLDER}/checked.json"
        self.checked_version = -1
        """Up to this version, the receipts have been repaired after every rewrite."""
        self.repaired_version = 0
        """The last version in which a repair changed any receipt."""
        with suppress(ValueError):  # the file is missing or damaged
            saved_id, checked, repaired = json.loads(store.read(self._path) or b"")
            if saved_id == table_id:
                self.checked_version = min(checked, version)
                self.repaired_version = repaired
        self._saved_version = self.checked_version

    def unrepaired_rewrites(self, latest_version: int) -> list[Rewrite]:
        """List the rewrites after which the receipts have yet to be repaired, the last first."""
        rewrites: list[Rewrite] = []
        for version in range(latest_version, self.checked_version, -1):
            info = self._commit_info(version)
            if info is None:  # the log has been cleaned up from here back
                return [*rewrites, Rewrite()]
            if REPAIRED in info:
                self.repaired_version = int(info[REPAIRED])
                break
            if rewrite := _as_rewrite(info):
                rewrites.append(rewrite)
        if not rewrites:
            self.checked_version = latest_version
        return rewrites

    def save(self) -> None:
        """Write the file. A slow process may put an older state back, which costs only time."""
        if self.checked_version != self._saved_version:
            state = [self._table_id, self.checked_version, self.repaired_version]
            self._store.write(self._path, json.dumps(state))
            self._saved_version = self.checked_version

    def _commit_info(self, version: int) -> dict[str, Any] | None:
        """Read what the log says about a commit. None if its file is gone."""
        # DeltaTable.history() counts back from the latest version, which may move meanwhile.
        text = self._store.read(f"{self._table}/_delta_log/{version:020}.json")
        if text is None:
            return None
        for line in text.splitlines():
            if b'"commitInfo"' not in line:
                continue
            action: dict[str, dict[str, Any]] = json.loads(line)
            if "commitInfo" in action:
                return action["commitInfo"]
        return {}


def _as_rewrite(commit_info: dict[str, Any]) -> Rewrite | None:
    """Describe the commit as a rewrite, or return None if it is none."""
    operation = commit_info.get("operation") or ""
    parameters = commit_info.get("operationParameters") or {}
    if operation == "RESTORE":
        return Rewrite(restored_to=_restored_to(parameters))
    has_predicate = parameters.get("predicate") not in (None, "[]")
    overwrites_all = parameters.get("mode") == "Overwrite" and not has_predicate
    if overwrites_all or "REPLACE TABLE" in operation:
        return Rewrite()
    return None


def _restored_to(parameters: dict[str, Any]) -> int | datetime | None:
    if str(parameters.get("version")).isdecimal():
        return int(parameters["version"])
    if str(parameters.get("datetime")).isdecimal():
        milliseconds = int(parameters["datetime"])
        return datetime.fromtimestamp(milliseconds / 1000, timezone.utc)
    return None


def repaired_receipt(current: Receipt, restored: StoredReceipt | None, rows: int) -> Receipt:
    """Return the receipt that is true of an increment which has `rows` rows after a rewrite.

    `restored` is its receipt in the version that was restored. The epoch and the names stay as they
    are in `current`, so that no older attempt can commit.
    """
    if restored and restored.rows in (None, rows):
        return replace(restored.receipt, epoch=current.epoch, label=current.label)
    if current.retracted and rows:  # so that reconcile retracts it again
        return replace(
            current,
            generation=current.generation - 1,
            outcome=IncrementStatus.DONE,
            retracted=False,
        )
    return Receipt(
        increment_id=current.increment_id,
        epoch=current.epoch,
        piece=current.piece,
        label=current.label,
    )

"""All that etlmanage asks of a folder of tables. Arguments and results can be pickled."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from etlmanage.errors import DatabaseError, LedgerMismatch, UsageError
from etlmanage.model.records import Label, Receipt, job_label
from etlmanage.system import faults
from etlmanage.targets.base import Survey
from etlmanage.targets.delta import keys
from etlmanage.targets.delta.columns import ID_ONLY, Columns
from etlmanage.targets.delta.receipts import NewReceipt, ReceiptFiles, StoredReceipt
from etlmanage.targets.delta.spool import Spool
from etlmanage.targets.delta.store import OWN_FOLDER, Store
from etlmanage.targets.delta.table import Change, Table
from etlmanage.values.types import ColumnType

FORMAT = 1


class Lake:
    """The tables under one root, and which control database owns them. For one thread.

    `Target` and `Write` describe the methods that have the same names there.
    """

    def __init__(self, root: str) -> None:
        self._store = Store(root)
        self._tables: dict[str, Table] = {}
        # The owner is an empty table's description: of two that make a table, only one succeeds.
        self._owner_uri = f"{root}/{OWN_FOLDER}"

    def exists(self) -> bool:
        return bool(self._store.names())

    # The owner.

    def owner(self, control_guid: str) -> str:
        try:
            owner_table = DeltaTable(self._owner_uri)
        except TableNotFoundError:
            owner_table = self._create_owner_table(control_guid)
        owner = json.loads(owner_table.metadata().description)
        if owner["format"] > FORMAT:
            raise DatabaseError(
                f"The receipts in {self._store.root} have format {owner['format']}, and this "
                f"etlmanage knows only up to {FORMAT}. Upgrade etlmanage on this machine."
            )
        return str(owner["control_guid"])

    def adopt(self, control_guid: str, family: str, work_items: list[str | None]) -> None:
        if self.owner(control_guid) != control_guid:
            with faults.around("target adopt"):
                DeltaTable(self._owner_uri).alter.set_table_description(_owned_by(control_guid))
        labels = {}
        for receipt in self.receipts_of(family):
            label = receipt.label
            if label.work_item in work_items and label.control_guid != control_guid:
                labels[receipt.increment_id] = replace(label, control_guid=control_guid)
        self.relabel(labels)

    def _create_owner_table(self, control_guid: str) -> DeltaTable:
        if "_delta_log" in self._store.names():
            raise UsageError(
                f"{self._store.root} is a Delta table, and target= takes a folder of tables. Give "
                "it the parent folder, and name the table in tables=."
            )
        only_if_first: Any = CommitProperties(max_commit_retries=0)
        try:
            with faults.around("target owner"):
                return DeltaTable.create(
                    self._owner_uri,
                    ID_ONLY,
                    description=_owned_by(control_guid),
                    commit_properties=only_if_first,
                )
        except DeltaError:
            if not DeltaTable.is_deltatable(self._owner_uri):  # or another run was first
                raise
        return DeltaTable(self._owner_uri)

    # One table.

    def columns(self, name: str) -> Columns:
        return self._table(name).columns()

    def widen(self, name: str, source_types: Mapping[str, ColumnType]) -> None:
        self._table(name).widen(source_types)

    def rows_by_increment(self, name: str, low: int, high: int) -> dict[int, int]:
        return self._latest(name).rows_by_increment(low, high)

    def has_table(self, name: str) -> bool:
        return self._latest(name).exists

    def has_foreign_rows(self, name: str) -> bool:
        return self._latest(name).has_foreign_rows()

    def look_up_keys(self, name: str, increment_id: int, given: Any) -> keys.Lookup:
        return keys.look_up(self._latest(name), increment_id, given)

    def families(self, name: str | None) -> set[str]:
        """Name the jobs that have receipts in that table or, without one, in any."""
        families = set()
        for table_name in [name] if name else self._table_names():
            for ids in self._files(table_name).latest_ids_of_each_job():
                if receipt := next(self._latest(table_name).receipts(ids), None):
                    families.add(receipt.label.family)
        return families

    def survey(
        self, name: str, family: str, work_item: str | None, ids: list[int]
    ) -> tuple[Survey, int]:
        """Read what a start needs, and the `repaired_version` by which `commit` sees a restore."""
        table = self._latest(name)
        newest = _newest_receipt(table, family, work_item)
        if newest is None:
            self._require_in_no_other_table(name, family, work_item)
        table.save_history()
        set_back = [
            receipt for receipt in table.set_back_receipts() if _is_of(receipt, family, work_item)
        ]
        highest = next(table.receipts(table.files.ids()), None)
        receipts = [*table.receipts(ids), *set_back]
        survey = Survey(
            receipts={receipt.increment_id: receipt for receipt in receipts},
            newest=newest,
            highest_increment=highest.increment_id if highest else 0,
            set_back=[receipt.increment_id for receipt in set_back],
        )
        return survey, table.repaired_version

    def _require_in_no_other_table(self, name: str, family: str, work_item: str | None) -> None:
        for other in self._table_names():
            if other == name:
                continue
            has_attempts = any(self._files(other).attempts(family, work_item))
            if has_attempts and _newest_receipt(self._latest(other), family, work_item):
                raise UsageError(
                    f"{job_label(family, work_item)} has its receipts in the Delta table {other}, "
                    f"so it cannot go on in {name}. Put tables= back, or give the job another name "
                    "to load that table from the start. To rename a table, move its folder."
                )

    def take_over(self, name: str, blank: Receipt) -> Receipt:
        table = self._table(name)
        result = blank

        def plan() -> Change | None:
            nonlocal result
            stored = table.stored_receipt(blank.increment_id)
            if stored is None:
                result = blank
                return Change(receipts=[NewReceipt(receipt=blank, rows=0, replaces=None)])
            if stored.receipt.epoch >= blank.epoch:
                result = stored.receipt
                return None
            result = replace(stored.receipt, epoch=blank.epoch)
            return Change(receipts=[NewReceipt(receipt=result, rows=stored.rows, replaces=stored)])

        table.change("takeover", plan)
        return result

    def commit(
        self,
        name: str,
        receipt: Receipt,
        rows: Spool,
        *,
        clears: bool,
        is_transient: bool,
        repaired_version: int | None,
    ) -> bool:
        """Commit the rows with their receipt. False if a later attempt has taken over.

        With `clears`, they replace the increment's earlier rows. `repaired_version` is the one that
        `survey` returned when the run began.
        """
        table = self._table(name)
        id = receipt.increment_id
        is_taken_over = False

        def plan() -> Change | None:
            nonlocal is_taken_over
            stored = table.stored_receipt(id)
            is_taken_over = stored is not None and stored.receipt.epoch != receipt.epoch
            if is_taken_over:
                return None
            if repaired_version not in (None, table.repaired_version):
                raise LedgerMismatch(
                    f"{table.uri} was restored or overwritten during this run, so increment {id} "
                    "committed nothing more. Run the job again: it says what is to be done."
                )
            rows_kept = stored.rows if stored and not clears else 0
            rows_after = None if is_transient or rows_kept is None else rows_kept + rows.rows
            return Change(
                receipts=[NewReceipt(receipt=receipt, rows=rows_after, replaces=stored)],
                rows=rows,
                cleared_id=id if clears else None,
            )

        table.change("finish" if receipt.outcome else "checkpoint", plan)
        return not is_taken_over

    # All tables.

    def receipts(self, ids: list[int], *, likely_table: str | None) -> dict[int, Receipt]:
        """Read these receipts from the likely table, and search the others only for the rest."""
        receipts = {}
        if likely_table and ids:
            for receipt in self._latest(likely_table).receipts(ids):
                receipts[receipt.increment_id] = receipt
        rest = set(ids) - set(receipts)
        return receipts | _read_originals(self._tables_with_files(rest, leave_out=likely_table))

    def receipts_of(self, family: str) -> list[Receipt]:
        ids_by_table = []
        for name in self._table_names():
            if ids := self._files(name).ids_of(family):
                ids_by_table.append((self._table(name), ids))
        candidates = _read_originals(ids_by_table).values()
        of_family = [receipt for receipt in candidates if receipt.label.family == family]
        return sorted(of_family, key=lambda receipt: receipt.increment_id)

    def highest_id(self) -> int:
        # An attempt draws its epoch after every other number in its receipt.
        return max((self._files(name).highest_epoch() for name in self._table_names()), default=0)

    def relabel(self, labels: Mapping[int, Label]) -> None:
        # A job's receipts are in one table, and so change in one commit.
        for table, ids in self._tables_with_files(set(labels)):
            table.change("relabel", partial(_plan_relabelling, table, ids, labels))

    def _tables_with_files(
        self, ids: set[int], *, leave_out: str | None = None
    ) -> Iterator[tuple[Table, list[int]]]:
        """Yield each table that has files of any of these increments, with their ids."""
        if not ids:
            return
        for name in self._table_names():
            if name != leave_out and (ids_there := self._files(name).ids_among(ids)):
                yield self._table(name), ids_there

    def _table_names(self) -> list[str]:
        return sorted(name for name in self._store.folders() if name != OWN_FOLDER)

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(self._store, name)
        return self._tables[name]

    def _latest(self, name: str) -> Table:
        return self._table(name).refresh()

    def _files(self, name: str) -> ReceiptFiles:
        return self._table(name).files


def _owned_by(control_guid: str) -> str:
    """Return the description for the owner's table."""
    return json.dumps({"control_guid": control_guid, "format": FORMAT})


def _plan_relabelling(table: Table, ids: list[int], labels: Mapping[int, Label]) -> Change | None:
    receipts = []
    for stored in table.stored_receipts(ids):
        relabelled = replace(stored.receipt, label=labels[stored.receipt.increment_id])
        receipts.append(NewReceipt(receipt=relabelled, rows=stored.rows, replaces=stored))
    return Change(receipts=receipts) if receipts else None


def _read_originals(ids_by_table: Iterable[tuple[Table, Iterable[int]]]) -> dict[int, Receipt]:
    """Read receipts from several tables, of which one may be a backup that lies beside another.

    A copy counts only if there is no original, as when a folder was renamed.
    """
    candidates: list[StoredReceipt] = []
    for table, ids in ids_by_table:
        candidates += table.refresh().stored_receipts(ids)
    # The last of an increment wins: an original over a copy, and then the highest token.
    candidates.sort(key=lambda stored: (not stored.is_copy, stored.token))
    return {stored.receipt.increment_id: stored.receipt for stored in candidates}


def _is_of(receipt: Receipt, family: str, work_item: str | None) -> bool:
    return receipt.label.family == family and receipt.label.work_item == work_item


def _newest_receipt(table: Table, family: str, work_item: str | None) -> Receipt | None:
    """Read the receipt of the job's latest attempt that has committed one."""
    for epoch, id in table.files.attempts(family, work_item):
        stored = table.stored_receipt(id)
        if stored and stored.receipt.epoch >= epoch and _is_of(stored.receipt, family, work_item):
            return stored.receipt
    return None

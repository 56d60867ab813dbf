"""All that etlmanage asks of a folder of tables. Arguments and results can be pickled."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from etlmanage.errors import DatabaseError, LedgerMismatch, UsageError
from etlmanage.model.records import Label, Receipt, job_label
from etlmanage.system import faults
from etlmanage.targets.base import Survey
from etlmanage.targets.delta import keys
from etlmanage.targets.delta.columns import ID, Columns
from etlmanage.targets.delta.receipts import ReceiptFiles
from etlmanage.targets.delta.spool import Spool
from etlmanage.targets.delta.store import OURS, Store
from etlmanage.targets.delta.table import Change, Table

FORMAT = 1


class Lake:
    """The tables under one root, and which control database owns them. For one thread."""

    def __init__(self, root: str) -> None:
        self._store = Store(root)
        self._tables: dict[str, Table] = {}
        # The owner is an empty table's description: of two that make a table, only one succeeds.
        self._owner = f"{root}/{OURS}"

    def is_there(self) -> bool:
        return bool(self._store.names())

    def owner(self, control_guid: str) -> str:
        try:
            delta = DeltaTable(self._owner)
        except TableNotFoundError:
            delta = self._make_owner(control_guid)
        said = json.loads(delta.metadata().description)
        if said["format"] > FORMAT:
            raise DatabaseError(
                f"The receipts in {self._store.root} have format {said['format']}, and this "
                f"etlmanage knows only up to {FORMAT}. Upgrade etlmanage on this machine."
            )
        return str(said["control_guid"])

    def adopt(self, control_guid: str, family: str, work_items: list[str | None]) -> None:
        if self.owner(control_guid) != control_guid:
            with faults.around("target adopt"):
                DeltaTable(self._owner).alter.set_table_description(_owned_by(control_guid))
        self.relabel(
            {
                one.increment_id: replace(one.label, control_guid=control_guid)
                for one in self.receipts_of(family)
                if one.label.work_item in work_items and one.label.control_guid != control_guid
            }
        )

    # One table.

    def columns(self, name: str) -> Columns:
        return self._table(name).columns()

    def rows_by_increment(self, name: str, low: int, high: int) -> dict[int, int]:
        return self._table(name).refresh().rows_by_increment(low, high)

    def has_table(self, name: str) -> bool:
        return self._table(name).refresh().exists

    def has_foreign_rows(self, name: str) -> bool:
        return self._table(name).refresh().has_foreign_rows()

    def look_up(self, name: str, id: int, given: Any) -> keys.Found:
        return keys.look_up(self._table(name).refresh(), id, given)

    def survey(
        self, name: str, family: str, work_item: str | None, ids: list[int]
    ) -> tuple[Survey, int]:
        """Also returns the table's `mended`, by which `commit` sees a restore during the run."""
        table = self._table(name).refresh()
        newest = _newest(table, family, work_item)
        for other in self._names() if newest is None else ():
            is_noted = other != name and any(self._files(other).attempts(family, work_item))
            if is_noted and _newest(self._table(other).refresh(), family, work_item):
                raise UsageError(
                    f"{job_label(family, work_item)} has its receipts in the Delta table {other}, "
                    f"so it cannot go on in {name}. Put tables= back, or give the job another name "
                    "to load that table from the start. To rename a table, move its folder."
                )
        table.save_history()
        lost = [one for one in table.set_back() if _is_of(one, family, work_item)]
        highest = next(_read(table, table.files.ids()), None)
        found = Survey(
            receipts={one.increment_id: one for one in (*_read(table, ids), *lost)},
            newest=newest,
            highest_increment=highest.increment_id if highest else 0,
            set_back=[one.increment_id for one in lost],
        )
        return found, table.mended

    def take_over(self, name: str, blank: Receipt) -> Receipt:
        table, result = self._table(name), blank

        def plan() -> Change | None:
            nonlocal result
            found = table.filed(blank.increment_id)
            if found and found.receipt.epoch >= blank.epoch:
                result = found.receipt
                return None
            result = replace(found.receipt, epoch=blank.epoch) if found else blank
            return Change([(result, found.rows if found else 0, found)])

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
        mended: int | None,
    ) -> bool:
        """False if a later attempt has taken the increment over."""
        table, id, is_ours = self._table(name), receipt.increment_id, True

        def plan() -> Change | None:
            nonlocal is_ours
            found = table.filed(id)
            if not (is_ours := not found or found.receipt.epoch == receipt.epoch):
                return None
            if mended not in (None, table.mended):
                raise LedgerMismatch(
                    f"{table.uri} was restored or overwritten during this run, so increment {id} "
                    "committed nothing more. Run the job again: it says what is to be done."
                )
            had = found.rows if found and not clears else 0
            left = None if is_transient or had is None else had + rows.rows
            return Change([(receipt, left, found)], rows, id if clears else None)

        table.change("finish" if receipt.outcome else "checkpoint", plan)
        return is_ours

    # All tables.

    def receipts(self, ids: list[int], likely: str | None) -> dict[int, Receipt]:
        found = _read(self._table(likely).refresh(), ids) if likely and ids else ()
        known = {one.increment_id: one for one in found}
        return known | _originals(self._holding(set(ids) - set(known), but=likely))

    def families(self, name: str) -> set[str]:
        table = self._table(name).refresh()
        each = (next(_read(table, ids), None) for ids in table.files.of_each_job())
        return {one.label.family for one in each if one}

    def receipts_of(self, family: str) -> list[Receipt]:
        each = ((self._table(name), self._files(name).ids_of(family)) for name in self._names())
        found = _originals(one for one in each if one[1]).values()
        mine = (one for one in found if one.label.family == family)
        return sorted(mine, key=lambda one: one.increment_id)

    def highest_id(self) -> int:
        """An attempt draws its epoch after every other number in its receipt."""
        return max((self._files(name).highest_epoch() for name in self._names()), default=0)

    def relabel(self, labels: Mapping[int, Label]) -> None:
        """A job's receipts are in one table, and so change in one commit."""

        def plan(table: Table, ids: list[int]) -> Change | None:
            found = [one for one in map(table.filed, ids) if one]
            new = (replace(one.receipt, label=labels[one.receipt.increment_id]) for one in found)
            changed = [(one, old.rows, old) for one, old in zip(new, found, strict=True)]
            return Change([*changed]) if changed else None

        for table, ids in self._holding(set(labels)):
            table.change("relabel", partial(plan, table, ids))

    def _holding(self, ids: set[int], but: str | None = None) -> Iterator[tuple[Table, list[int]]]:
        for name in self._names() if ids else ():
            if name != but and (some := self._files(name).among(ids)):
                yield self._table(name), some

    def _names(self) -> list[str]:
        return sorted(name for name in self._store.folders() if name != OURS)

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(self._store, name)
        return self._tables[name]

    def _files(self, name: str) -> ReceiptFiles:
        return self._table(name).files

    def _make_owner(self, control_guid: str) -> DeltaTable:
        if "_delta_log" in self._store.names():
            raise UsageError(
                f"{self._store.root} is a Delta table, and target= takes a folder of tables. Give "
                "it the parent folder, and name the table in tables=."
            )
        first: Any = CommitProperties(max_commit_retries=0)
        try:
            with faults.around("target owner"):
                schema, said = pa.schema([(ID, pa.int64())]), _owned_by(control_guid)
                return DeltaTable.create(
                    self._owner, schema, description=said, commit_properties=first
                )
        except DeltaError:
            if not DeltaTable.is_deltatable(self._owner):  # or another run was first
                raise
        return DeltaTable(self._owner)


def _owned_by(control_guid: str) -> str:
    return json.dumps({"control_guid": control_guid, "format": FORMAT})


def _read(table: Table, ids: Iterable[int]) -> Iterator[Receipt]:
    return (one.receipt for one in map(table.filed, ids) if one)


def _originals(where: Iterable[tuple[Table, Iterable[int]]]) -> dict[int, Receipt]:
    """A backup of a table may lie beside it. A copy counts only for a folder that was renamed."""
    found = [one for table, ids in where for one in map(table.refresh().filed, ids) if one]
    found.sort(key=lambda one: (not one.is_copy, one.token))
    return {one.receipt.increment_id: one.receipt for one in found}


def _is_of(receipt: Receipt, family: str, work_item: str | None) -> bool:
    return (receipt.label.family, receipt.label.work_item) == (family, work_item)


def _newest(table: Table, family: str, work_item: str | None) -> Receipt | None:
    for epoch, id in table.files.attempts(family, work_item):
        for one in _read(table, [id]):
            if one.epoch >= epoch and _is_of(one, family, work_item):
                return one
    return None

"""The `Target` for a folder of Delta tables. It hands nearly every call to a `Lake`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from etlmanage.errors import NotFound, UsageError
from etlmanage.model.records import IncrementRecord, Label, Receipt
from etlmanage.targets.base import Survey, Target
from etlmanage.targets.base_write import Assignment, Write
from etlmanage.targets.delta.access import Access
from etlmanage.targets.delta.lake import Lake
from etlmanage.targets.delta.write import DeltaWrite
from etlmanage.targets.table_names import Keys, TableName


class DeltaTarget(Target):
    """A lake. `for_tables` binds it to a job's one table, which also keeps the job's receipts."""

    def __init__(self, root: str, table: str | None = None, *, is_transient: bool = False) -> None:
        self.name = f"delta+{root}" if root.startswith("s3://") else f"delta+file://{root}"
        self._root = root
        self._table = table
        self._is_transient = is_transient
        self._access = Access(root)
        self._repaired_version: int | None = None
        """The table's `repaired_version` when the run began."""
        self._compared: set[object] = set()

    @property
    def _lake(self) -> Lake:
        return self._access.lake()

    @property
    def _job_table(self) -> str:
        assert self._table, "only a job writes, and it has declared its table"
        return self._table

    def for_tables(self, tables: tuple[TableName, ...], transient: Collection[TableName]) -> Target:
        name = str(tables[0]) if tables else None
        return DeltaTarget(self._root, name, is_transient=bool(transient))

    def check_tables(self, tables: tuple[TableName, ...], keys: Keys) -> None:
        super().check_tables(tables, keys)
        if not tables:
            raise UsageError(f'A job keeps its receipts in its table of {self}. Pass tables=["…"].')
        if len(tables) > 1:
            raise UsageError(
                f"A Delta commit covers one table, and tables= has {len(tables)}: "
                f"{', '.join(map(str, tables))}. Give each table a job or a work_item of its own."
            )
        name = str(tables[0])
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
            raise UsageError(
                f"{name!r} cannot name a table's folder in {self}. Begin with a letter or digit, "
                "and use those, _, - and . only. A parent folder goes into target=."
            )

    def write(self, assignment: Assignment) -> Write:
        return DeltaWrite(
            assignment,
            self._access,
            self._job_table,
            repaired_version=self._repaired_version,
            is_transient=self._is_transient,
            compared=self._compared,
        )

    def take_over(self, blank: Receipt, record: IncrementRecord, wait: float | None) -> Receipt:
        return self._lake.take_over(self._job_table, blank)

    def owner(self, control_guid: str, wait: float | None = None) -> str:
        self._access.forget()  # a run begins, and tables may have been made anew since the last
        return self._lake.owner(control_guid)

    def receipts(self, ids: Collection[int], wait: float | None = None) -> dict[int, Receipt]:
        return self._lake.receipts(list(ids), likely_table=self._table)

    def families(self) -> set[str]:
        return self._lake.families(self._table)

    def receipts_of(self, family: str) -> list[Receipt]:
        return self._lake.receipts_of(family)

    def survey(
        self, family: str, work_item: str | None, ids: Collection[int], wait: float | None = None
    ) -> Survey:
        survey, self._repaired_version = self._lake.survey(
            self._job_table, family, work_item, list(ids)
        )
        return survey

    def highest_id(self, wait: float | None = None) -> int:
        return self._lake.highest_id()

    def adopt(self, control_guid: str, family: str, work_items: Iterable[str | None]) -> None:
        self._lake.adopt(control_guid, family, list(work_items))

    def relabel(self, labels: Mapping[int, Label], wait: float | None = None) -> None:
        self._lake.relabel(dict(labels))

    def rows_by_increment(self, table: TableName, low: int, high: int) -> Mapping[int, int]:
        return self._lake.rows_by_increment(str(table), low, high)

    def has_table(self, table: TableName) -> bool:
        return self._lake.has_table(str(table))

    def has_foreign_rows(self, table: TableName) -> bool:
        return self._lake.has_foreign_rows(str(table))

    def require_exists(self) -> None:
        if not self._lake.exists():
            raise NotFound(
                f"{self.name} is empty or does not exist. Check the URL. If the target is lost, "
                "run the job once: it makes an empty one."
            )

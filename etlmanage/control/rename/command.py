"""The methods of `ControlDb` that rename. Each checks the new name, and makes one transaction."""

from __future__ import annotations

from typing import Any

from etlmanage.api.arguments import work_item_of
from etlmanage.control.base import Base
from etlmanage.control.lookup import work_item_text
from etlmanage.control.rename.job import rename_job, rename_work_item
from etlmanage.control.rename.source import rename_source
from etlmanage.errors import UsageError
from etlmanage.model.limits import checked_name


class RenameCommands(Base):
    def rename(self, what: str, *names: object) -> None:
        """`rename("job", old, new)`, or for "source" and "work-item" `(what, job, old, new)`.

        The ledger, the history and the consumers are kept, and the next run of each relabels its
        receipts. "" stands for no work item. `new` may be a name that has loaded nothing.
        """
        kind = str(what).lower().replace("_", "-")
        given: tuple[Any, ...] = names
        if kind == "job" and len(given) == 2:
            self.rename_job(*given)
        elif kind == "source" and len(given) == 3:
            self.rename_source(*given)
        elif kind == "work-item" and len(given) == 3:
            self.rename_work_item(*given)
        else:
            raise UsageError(
                "Rename one of: job OLD NEW, source JOB OLD NEW, work-item JOB OLD NEW."
            )

    def rename_job(self, old: str, new: str) -> None:
        """With its steps, under all work items."""
        checked_name(new, "The new name")
        self._refresh_and_write(lambda connection: rename_job(connection, old, new))

    def rename_source(self, job: str, old: str, new: str) -> None:
        """Under all work items."""
        checked_name(new, "The new name")
        self._refresh_and_write(lambda connection: rename_source(connection, job, old, new))

    def rename_work_item(self, job: str, old: object, new: object) -> None:
        """With the job's steps."""
        old_item = work_item_text(old)
        new_item = None if new in (None, "") else work_item_of(new)
        self._refresh_and_write(
            lambda connection: rename_work_item(connection, job, old_item, new_item)
        )

"""`etlmanage replay`: having finished increments cleared and loaded again."""

from __future__ import annotations

from collections.abc import Iterable

from etlmanage.control.replays.requesting import RequestingCommand
from etlmanage.control.replays.selection import Selector
from etlmanage.control.replays.touched import Touched
from etlmanage.model.records import RedoRequest


class ReplayCommand(RequestingCommand):
    def replay(
        self,
        job: str,
        *,
        source: str | None = None,
        work_item: object = None,
        instance: int | None = None,
        increment: int | Iterable[int] | None = None,
        start: object = None,
        end: object = None,
        all: bool = False,
        dry_run: bool = False,
        cancel: bool = False,
        allow_shrink: bool = False,
        keep_rows: bool = False,
        only: bool = False,
        reason: str | None = None,
    ) -> Touched:
        """Queue finished or skipped increments, which the job's next run clears and loads again.

        A range before the first window is a backfill. The mark never moves. Raises CannotClear if
        the job declares no way to clear, unless `keep_rows`.
        """
        selector = Selector(
            job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
            all=all,
        )
        request = RedoRequest(
            reason=reason,
            allow_shrink=allow_shrink,
            keep_rows=keep_rows,
        )
        return self._queue_or_cancel(selector, request, only=only, cancel=cancel, dry_run=dry_run)

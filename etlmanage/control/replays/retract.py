"""`etlmanage retract`: having finished increments cleared, and not loaded again."""

from __future__ import annotations

from collections.abc import Iterable

from etlmanage.control.replays.requesting import RequestingCommand
from etlmanage.control.replays.selection import Selector
from etlmanage.control.replays.touched import Touched
from etlmanage.model.records import Action, RedoRequest


class RetractCommand(RequestingCommand):
    def retract(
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
        keep_rows: bool = False,
        reason: str | None = None,
    ) -> Touched:
        """Like `replay`, but the next run only clears the increments, which end as `skipped`."""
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
            action=Action.RETRACT,
            reason=reason,
            allow_shrink=True,
            keep_rows=keep_rows,
        )
        return self._queue_or_cancel(selector, request, only=True, cancel=cancel, dry_run=dry_run)

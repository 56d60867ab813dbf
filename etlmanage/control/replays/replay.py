"""`etlmanage replay`: having finished increments cleared and loaded again."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from etlmanage.control.base import Base
from etlmanage.control.replays import cancelling, queueing
from etlmanage.control.replays.selection import Selector
from etlmanage.control.replays.touched import Touched
from etlmanage.model.records import RedoRequest
from etlmanage.secrets.error_text import safe_text


class ReplayCommand(Base):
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
            reason=safe_text(reason) if reason else reason,
            allow_shrink=allow_shrink,
            keep_rows=keep_rows,
        )
        if cancel:
            change = partial(cancelling.cancel, selector=selector, request=request, dry_run=dry_run)
        else:
            change = partial(
                queueing.queue, selector=selector, request=request, only=only, dry_run=dry_run
            )
        return self._refresh_and_write(change, dry_run=dry_run)

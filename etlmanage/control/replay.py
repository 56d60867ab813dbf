"""Replaying, retracting and skipping increments."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import Connection

from etlmanage.control import queueing
from etlmanage.control.base import Base
from etlmanage.control.queueing import Request, Touched
from etlmanage.control.selection import Selector
from etlmanage.errors import NotFound, UsageError
from etlmanage.increment import recovery, replays
from etlmanage.instance import process
from etlmanage.instance.ending import safe_text
from etlmanage.records import Action, IncrementRecord

__all__ = ["Replays", "Touched"]


class Replays(Base):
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
            job=job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
        )
        request = Request(
            action=Action.REPLAY,
            dry_run=dry_run,
            allow_shrink=allow_shrink,
            keep_rows=keep_rows,
            only=only,
            reason=reason and safe_text(reason),
        )
        return self._carry_out(selector, request, cancel)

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
        dry_run: bool = False,
        cancel: bool = False,
        keep_rows: bool = False,
        reason: str | None = None,
    ) -> Touched:
        """Like `replay`, but the next run only clears the increments, which end as `skipped`."""
        selector = Selector(
            job=job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
        )
        request = Request(
            action=Action.RETRACT,
            dry_run=dry_run,
            allow_shrink=True,
            keep_rows=keep_rows,
            only=True,
            reason=reason and safe_text(reason),
        )
        return self._carry_out(selector, request, cancel)

    def skip(
        self,
        job: str,
        *,
        reason: str,
        source: str | None = None,
        work_item: object = None,
        instance: int | None = None,
        increment: int | Iterable[int] | None = None,
        start: object = None,
        end: object = None,
    ) -> list[IncrementRecord]:
        """Give up unfinished increments. What their checkpoints committed stays in the target."""
        selector = Selector(
            job=job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
        )
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError("A skip needs a reason, for whoever reads the ledger later.")

        def work(connection: Connection) -> list[IncrementRecord]:
            found = selector.select(connection)
            queueing.refuse_running(found)
            skipped = [
                one
                for one in found
                if one.is_open and recovery.skip(connection, one, safe_text(reason))
            ]
            if not skipped:
                raise NotFound(
                    "No selected increment is unfinished. To take finished ones back, use "
                    "etlmanage retract."
                )
            replays.note(connection, skipped, "skip", process.actor(), reason)
            dropped = [one for one in skipped if one.action is Action.REPLAY]
            queueing.withdraw(connection, queueing.dependents(connection, dropped), reason)
            return skipped

        self._see_deaths()
        return self._write(work)

    def _carry_out(self, selector: Selector, request: Request, cancel: bool) -> Touched:
        self._see_deaths()
        step = queueing.cancel if cancel else queueing.queue
        transact = self._read if request.dry_run else self._write
        return transact(lambda db: step(db, selector, request))

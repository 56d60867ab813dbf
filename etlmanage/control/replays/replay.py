"""Replaying, retracting and skipping increments."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.replays import queueing
from etlmanage.control.replays.queueing import Touched
from etlmanage.control.replays.selection import Selector
from etlmanage.errors import NotFound
from etlmanage.ledger import requests
from etlmanage.ledger.redo import replays
from etlmanage.model.limits import checked_reason
from etlmanage.model.records import Action, IncrementRecord, Order
from etlmanage.secrets.error_text import safe_text
from etlmanage.system import process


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
        selector = Selector(job, source, work_item, instance, increment, start, end, all)
        order = Order(reason=reason, allow_shrink=allow_shrink, keep_rows=keep_rows)
        return self._carry_out(selector, order, only=only, cancel=cancel, dry_run=dry_run)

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
        selector = Selector(job, source, work_item, instance, increment, start, end, all)
        order = Order(action=Action.RETRACT, reason=reason, allow_shrink=True, keep_rows=keep_rows)
        return self._carry_out(selector, order, only=True, cancel=cancel, dry_run=dry_run)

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
        selector = Selector(job, source, work_item, instance, increment, start, end)
        why = safe_text(checked_reason(reason))

        def work(connection: Connection) -> list[IncrementRecord]:
            found = selector.select(connection)
            queueing.refuse_running(found)
            skipped = [one for one in found if one.is_open and replays.skip(connection, one, why)]
            if not skipped:
                raise NotFound(
                    "No selected increment is unfinished. To take finished ones back, use "
                    "etlmanage retract."
                )
            requests.about(connection, skipped, "skip", process.actor(), reason)
            dropped = [one for one in skipped if one.action is Action.REPLAY]
            queueing.withdraw(connection, queueing.dependents(connection, dropped), reason)
            return skipped

        return self._act(work)

    def _carry_out(
        self, selector: Selector, order: Order, *, only: bool, cancel: bool, dry_run: bool
    ) -> Touched:
        order = replace(order, reason=order.reason and safe_text(order.reason))
        step = queueing.cancel if cancel else partial(queueing.queue, only=only)
        self._see_deaths()
        work = partial(step, selector=selector, order=order, dry_run=dry_run)
        return self._read(work) if dry_run else self._write(work)

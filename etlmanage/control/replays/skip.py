"""`etlmanage skip`: giving up unfinished increments."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.replays import cancelling, mirrors, refusals
from etlmanage.control.replays.selection import Selector
from etlmanage.errors import NotFound
from etlmanage.ledger import requests
from etlmanage.ledger.redo import replays
from etlmanage.model.limits import checked_reason
from etlmanage.model.records import Action, IncrementRecord
from etlmanage.secrets.error_text import safe_text
from etlmanage.system import process


class SkipCommand(Base):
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
            job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
        )
        safe_reason = safe_text(checked_reason(reason))

        def skip_selected(connection: Connection) -> list[IncrementRecord]:
            selected = selector.select(connection)
            mirrors.refuse(connection, mirrors.split(connection, selected)[0], "skip")
            refusals.refuse_running(selected)
            skipped = []
            for record in selected:
                if record.is_open and replays.skip(connection, record, safe_reason):
                    skipped.append(record)
            if not skipped:
                raise NotFound(
                    "No selected increment is unfinished. To take finished ones back, use "
                    "etlmanage retract."
                )
            requests.about(connection, skipped, "skip", process.actor(), reason)
            dropped_replays = [record for record in skipped if record.action is Action.REPLAY]
            dependents = cancelling.find_dependents(connection, dropped_replays)
            cancelling.withdraw(connection, dependents, reason)
            return skipped

        return self._refresh_and_write(skip_selected)

"""What `replay` and `retract` share: making their request, or cancelling one that waits."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from etlmanage.control.base import Base
from etlmanage.control.replays import cancelling, queueing
from etlmanage.control.replays.selection import Selector
from etlmanage.control.replays.touched import Touched
from etlmanage.model.records import RedoRequest
from etlmanage.secrets.error_text import safe_text


class RequestingCommand(Base):
    def _queue_or_cancel(
        self, selector: Selector, request: RedoRequest, *, only: bool, cancel: bool, dry_run: bool
    ) -> Touched:
        if request.reason:
            request = replace(request, reason=safe_text(request.reason))
        if cancel:
            change = partial(cancelling.cancel, selector=selector, request=request, dry_run=dry_run)
        else:
            change = partial(
                queueing.queue, selector=selector, request=request, only=only, dry_run=dry_run
            )
        return self._refresh_and_write(change, dry_run=dry_run)

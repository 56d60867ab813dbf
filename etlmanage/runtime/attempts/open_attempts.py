"""A run's attempts that have not ended, and which of them the caller is inside."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextvars import ContextVar

from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.phases import OVER, Phase

_entered_here: ContextVar[tuple[Attempt, ...]] = ContextVar("etlmanage_attempts", default=())
"""The attempts, of any run, that this thread or asyncio task is inside. The innermost is last."""


class OpenAttempts:
    """The attempts that one run has claimed and not yet ended."""

    def __init__(self) -> None:
        self.own: Attempt | None = None
        """The increment that a run without a source is, from when it is first asked for."""
        self._by_id: dict[int, Attempt] = {}

    def __iter__(self) -> Iterator[Attempt]:
        return iter(list(self._by_id.values()))  # a copy, since attempts end meanwhile

    def __len__(self) -> int:
        return len(self._by_id)

    def track(self, attempt: Attempt) -> None:
        """Take note of an attempt's new phase."""
        entered = [other for other in _entered_here.get() if other is not attempt]
        if attempt.is_inside and attempt is not self.own:
            entered.append(attempt)
        _entered_here.set(tuple(entered))
        if attempt.phase in OVER:
            self._by_id.pop(attempt.record.id, None)
        else:
            self._by_id[attempt.record.id] = attempt

    def innermost(self) -> Attempt | None:
        """The increment that the caller is in. A helper thread is in the only one that is open."""
        entered = [attempt for attempt in self if attempt.is_inside and attempt is not self.own]
        for attempt in reversed(_entered_here.get()):
            if attempt in entered:
                return attempt
        is_helper_thread = len(entered) == 1 and entered[0].thread != threading.get_ident()
        return entered[0] if is_helper_thread else None

    def give_back_unentered(self, source_id: int) -> None:
        """Release the increments of that source that this thread was handed and never entered."""
        for attempt in self:
            is_unentered = attempt.phase is Phase.HANDED_OUT
            is_of_this_thread = attempt.thread == threading.get_ident()
            if is_unentered and is_of_this_thread and attempt.record.source_id == source_id:
                attempt.give_back()


def around(attempt: Attempt) -> list[Attempt]:
    """The other attempts that the caller is inside."""
    return [other for other in _entered_here.get() if other is not attempt]

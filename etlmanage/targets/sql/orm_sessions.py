"""ORM sessions on the target's connection, whose changes are lost unless they are flushed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from sqlalchemy import event

from etlmanage.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_FLUSHED = "etlmanage.flushed"
"""Objects since a session's last commit. If it has a savepoint, closing undoes them."""


class Sessions:
    """Those that were bound to one connection."""

    def __init__(self, was_undone: Callable[[], bool]) -> None:
        self._was_undone = was_undone
        self._open: set[Session] = set()
        self._dropped = 0
        if "sqlalchemy.orm" in sys.modules:  # a script without it does not pay for the import
            _listen()

    def add(self, session: Session) -> None:
        self._open.add(session)
        vars(session)["close"] = partial(self._close, session)  # there is no event before that

    def require_flushed(self) -> None:
        if left := self._dropped + sum(map(_unflushed, self._open)):
            raise UsageError(
                f"An ORM Session had not flushed or committed {left:,} of its objects, which would "
                "be lost. Call session.commit() before you close it or leave the block: on this "
                "connection that only flushes."
            )
        self._open = {one for one in self._open if one.in_transaction()}

    def forget(self) -> None:
        self._open, self._dropped = set(), 0

    def _close(self, session: Session) -> None:
        left, flushed = _unflushed(session), session.info.get(_FLUSHED, 0)
        type(session).close(session)
        self._open.discard(session)
        if sys.exc_info()[1] is None:  # else the script knows that the work has failed
            self._dropped += left + (flushed if self._was_undone() else 0)


def _unflushed(session: Session) -> int:
    return len(session.new) + len(session.deleted) + sum(map(session.is_modified, session.dirty))


@cache
def _listen() -> None:
    from sqlalchemy.orm import Session

    def began(session: Session, _: object) -> None:
        for bind in (session.bind, *getattr(session, "binds", {}).values()):
            if isinstance(sessions := getattr(bind, "sessions", None), Sessions):
                sessions.add(session)

    def flushed(session: Session, _: object) -> None:
        if "close" in vars(session):
            session.info[_FLUSHED] = session.info.get(_FLUSHED, 0) + _unflushed(session)

    event.listen(Session, "after_transaction_create", began)
    event.listen(Session, "after_flush", flushed)
    for ending in ("after_commit", "after_rollback"):
        event.listen(Session, ending, lambda session: session.info.pop(_FLUSHED, None))

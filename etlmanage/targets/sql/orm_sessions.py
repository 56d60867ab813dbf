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
"""In a session's `info`: how many objects it has flushed since its last commit.

If the session has a savepoint, closing it undoes them.
"""


class OrmSessions:
    """The ORM sessions that were bound to one connection."""

    def __init__(self, *, was_undone: Callable[[], bool]) -> None:
        self._was_undone = was_undone
        """Says whether a savepoint has undone the connection's last write."""
        self._open: set[Session] = set()
        self._lost_by_closing = 0
        if "sqlalchemy.orm" in sys.modules:  # a script without it does not pay for the import
            _listen_to_sessions()

    def add(self, session: Session) -> None:
        self._open.add(session)
        vars(session)["close"] = partial(self._close, session)  # there is no event before that

    def require_flushed(self) -> None:
        lost = self._lost_by_closing + sum(map(_count_unflushed, self._open))
        if lost:
            raise UsageError(
                f"An ORM Session had not flushed or committed {lost:,} of its objects, which would "
                "be lost. Call session.commit() before you close it or leave the block: on this "
                "connection that only flushes."
            )
        self._open = {session for session in self._open if session.in_transaction()}

    def forget(self) -> None:
        self._open = set()
        self._lost_by_closing = 0

    def _close(self, session: Session) -> None:
        """Close the session, and count the objects that are thereby lost."""
        unflushed = _count_unflushed(session)
        flushed = session.info.get(_FLUSHED, 0)
        type(session).close(session)
        self._open.discard(session)
        if sys.exc_info()[1] is not None:  # the script knows that the work has failed
            return
        self._lost_by_closing += unflushed
        if self._was_undone():
            self._lost_by_closing += flushed


def _count_unflushed(session: Session) -> int:
    modified = sum(1 for instance in session.dirty if session.is_modified(instance))
    return len(session.new) + len(session.deleted) + modified


@cache
def _listen_to_sessions() -> None:
    """Follow every session of the process, from the first call on."""
    from sqlalchemy.orm import Session

    event.listen(Session, "after_transaction_create", _on_begin)
    event.listen(Session, "after_flush", _on_flush)
    event.listen(Session, "after_commit", _on_end)
    event.listen(Session, "after_rollback", _on_end)


def _on_begin(session: Session, _transaction: object) -> None:
    for bind in (session.bind, *getattr(session, "binds", {}).values()):
        sessions = getattr(bind, "sessions", None)
        if isinstance(sessions, OrmSessions):
            sessions.add(session)


def _on_flush(session: Session, _context: object) -> None:
    is_on_target = "close" in vars(session)  # see `OrmSessions.add`
    if is_on_target:
        session.info[_FLUSHED] = session.info.get(_FLUSHED, 0) + _count_unflushed(session)


def _on_end(session: Session) -> None:
    session.info.pop(_FLUSHED, None)

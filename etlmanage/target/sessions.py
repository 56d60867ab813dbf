"""ORM sessions on the target's connection, whose changes are lost unless they are flushed."""

from __future__ import annotations

import sys
from functools import cache, partial
from typing import TYPE_CHECKING

from sqlalchemy import event

from etlmanage.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


class Sessions:
    """Those that were bound to one connection."""

    def __init__(self) -> None:
        self._open: set[Session] = set()
        self._dropped = 0
        if "sqlalchemy.orm" in sys.modules:  # a script without it does not pay for the import
            _listen()

    def add(self, session: Session) -> None:
        self._open.add(session)
        vars(session)["expunge_all"] = partial(self._closing, session)

    def require_flushed(self) -> None:
        if left := self._dropped + sum(map(_unflushed, self._open)):
            raise UsageError(
                f"An ORM Session had not flushed {left:,} of its objects, which would be lost. "
                "Call session.commit() before you close it or leave the block: on this connection "
                "that only flushes."
            )
        self._open = {one for one in self._open if one.in_transaction()}

    def _closing(self, session: Session) -> None:
        """There is no event before a session closes, and closing begins with this call."""
        if sys.exc_info()[1] is None:  # else the script knows that the work has failed
            self._dropped += _unflushed(session)
        type(session).expunge_all(session)


def _unflushed(session: Session) -> int:
    return len(session.new) + len(session.deleted) + sum(map(session.is_modified, session.dirty))


@cache
def _listen() -> None:
    from sqlalchemy.orm import Session

    def began(session: Session, _: object) -> None:
        if isinstance(sessions := getattr(session.bind, "sessions", None), Sessions):
            sessions.add(session)

    event.listen(Session, "after_transaction_create", began)

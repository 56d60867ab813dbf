"""The transaction of a load, which each server guards and reports on in its own way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection

from etlmanage.errors import UsageError

T = TypeVar("T")
OWNED = "etlmanage owns this transaction, so do not commit it or roll it back"


def refusal(facts: str) -> UsageError:
    return UsageError(
        f"{facts}, and {OWNED}. To commit, call checkpoint(). To undo work, raise an exception or "
        "use begin_nested(). Run what commits by itself before the job, on another connection."
    )


def ended(error: BaseException | None = None) -> UsageError:
    cause = f"the error '{error}'" if error else "a commit, a rollback or an error"
    return refusal(f"The target's transaction was ended by {cause}. Its work is lost")


class LoadTransaction:
    """One transaction after another on a connection. Only `commit` can commit them.

    What it says of their state comes from the server or its driver, wherever they can be asked.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self.spoiled: UsageError | None = None
        """Why it must not be committed, such as a rollback that the script believes in."""
        self.writes_at_begin: object = None

    def begin(self, lock_wait: float | None) -> None:
        """With `lock_wait`, no statement waits longer for a lock than that many seconds."""
        raise NotImplementedError

    def commit(self) -> None:
        """Commit, or raise if this is no longer the transaction that `begin` started."""
        raise NotImplementedError

    def begin_on_use(self, begin: Callable[[], None] | None) -> bool:
        """Have any use of the driver call that first; None undoes it. False if it cannot."""
        return False

    def work_for(self, increment_id: int, epoch: int) -> None:
        """From now on these transactions hold the work of that attempt."""

    def committed_early(self, increment_id: int) -> bool:
        """Whether an attempt at it got a commit past the guard. The next commit forgets that."""
        return False

    def handed_out(self, connection: T) -> T:
        """The driver's or the pool's connection, as the script gets it."""
        return connection

    def unguard(self) -> None:
        """Let the connection be rolled back, and used as before."""

    def allow_rollback(self) -> None:
        """Before SQLAlchemy rolls back after an error, which a refusal would hide."""

    def is_open(self) -> bool:
        """False once it is known to have ended. Costs no round trip."""
        return True

    def is_refusal(self, error: BaseException) -> bool:
        """Whether the driver's error came from the guard."""
        return False

    def writes(self) -> object:
        """A value that changes only when a statement writes to a lasting table, or tries to.

        A write that it misses costs a checkpoint. A read that it took for one could lose rows.
        """
        raise NotImplementedError

    def is_dirty(self) -> bool:
        """Whether a rollback may lose work. True when that is not known."""
        raise NotImplementedError

    def may_discard(self) -> bool:
        """Whether a rollback would lose nothing. Ask it last: the transaction may not survive."""
        return not self.is_dirty()

    def session_id(self) -> int | None:
        """For `Server.waiting_for`, on a server where a wait for a lock has no end."""
        return None

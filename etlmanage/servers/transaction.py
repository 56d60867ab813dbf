"""The transaction of a load, which each server guards and reports on in its own way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection

from etlmanage.errors import UsageError

T = TypeVar("T")
GUARD_MESSAGE = "etlmanage owns this transaction, so do not commit it or roll it back"


def refusal_error(facts: str) -> UsageError:
    """Return the error for a script that tried to end the transaction. `facts` says how."""
    return UsageError(
        f"{facts}, and {GUARD_MESSAGE}. To commit, call checkpoint(). "
        "To undo work, raise an exception or use begin_nested(). "
        "Run what commits by itself before the job, on another connection."
    )


def ended_error(error: BaseException | None = None) -> UsageError:
    """Return the error for a transaction that turns out to have ended."""
    cause = f"the error '{error}'" if error else "a commit, a rollback or an error"
    return refusal_error(f"The target's transaction was ended by {cause}. Its work is lost")


class LoadTransaction:
    """Runs one transaction after another on a connection, with a guard: only `commit` commits.

    What it says of their state comes from the server or its driver, wherever they can be asked.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self.spoiled: UsageError | None = None
        """Why it must not be committed, such as a rollback that the script believes took place."""
        self.writes_at_begin: object = None
        """What `writes` would have returned when the transaction began."""

    def begin(self, lock_wait: float | None) -> None:
        """Begin a guarded transaction. `lock_wait` bounds each wait for a lock, in seconds."""
        raise NotImplementedError

    def commit(self) -> None:
        """Commit, or raise if this is no longer the transaction that `begin` started."""
        raise NotImplementedError

    def begin_on_use(self, begin: Callable[[], None] | None) -> bool:
        """Have any use of the driver call `begin` first, or with None stop doing so.

        Returns False if the driver's use cannot be watched.
        """
        return False

    def work_for(self, increment_id: int, epoch: int) -> None:
        """Note that from now on these transactions hold the work of that attempt."""

    def committed_early(self, increment_id: int) -> bool:
        """Whether an attempt at the increment got a commit past the guard.

        The next commit forgets that.
        """
        return False

    def handed_out(self, connection: T) -> T:
        """Return the driver's or the pool's connection as the script is to get it."""
        return connection

    def unguard(self) -> None:
        """Remove the guard, so that the connection can be rolled back and used as before."""

    def allow_rollback(self) -> None:
        """Let SQLAlchemy roll back after an error. A refusal would hide that error."""

    def is_open(self) -> bool:
        """Whether the transaction is open, as far as is known without a round trip."""
        return True

    def is_refusal(self, error: BaseException) -> bool:
        """Whether the driver's error came from the guard."""
        return False

    def writes(self) -> object:
        """Return a value that changes only when a statement writes to a lasting table, or tries.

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
        """Return the id for `sessions_waiting_for`, on a server where a lock wait has no end."""
        return None

"""Short transactions on a target, apart from a job's load."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError
from etlmanage.servers.base import TURN_WAIT
from etlmanage.target import receipts
from etlmanage.target.load import TAKEOVER_WAIT, Load

T = TypeVar("T")


def read(target: Database, work: Callable[[Connection], T], wait: float | None = None) -> T:
    """`wait` shortens the time for which a writer may keep readers out of an embedded target."""

    def once() -> T:
        with target.connection() as connection:
            target.server.begin_read(connection)
            return work(connection)

    return target.retry(once, outage=2, lock=(wait or TURN_WAIT) if target.path else TAKEOVER_WAIT)


def write(target: Database, work: Callable[[Connection], T], lock_wait: float | None) -> T:
    """Run `work`, which may be repeated, and commit it."""

    def once() -> T:
        load = Load(target, lock_wait)
        try:
            with load.own() as connection:
                result = work(connection)
            load.commit()
            return result
        finally:
            load.close()

    return target.retry(once, outage=2, lock=0)


def owner(target: Database, control_guid: str, wait: float | None = None) -> str:
    """The control database that the target belongs to: this one, if it belonged to none."""

    def create() -> None:
        with target.connection() as connection:
            with target.server.schema_lock(connection, control=False):
                receipts.create_tables(connection, control_guid)

    target.refresh()

    def find() -> tuple[str, int] | None:
        try:
            return read(target, receipts.read_owner, wait)
        except DatabaseError as error:
            if target.fault(error) is not Fault.NO_TABLE:
                raise
            return None

    try:
        if (found := find()) is None:
            target.retry(create, outage=2, lock=wait or TURN_WAIT)
            found = find()
    except DatabaseError as error:
        if target.path or target.fault(error) is not Fault.NO_RIGHT:
            raise
        raise DatabaseError(
            f"Cannot make or use the receipts, etl_receipt and etl_receipt_owner, in {target}: "
            f"{target.reason(error.__context__ or error)}. Let this user create tables there, or "
            "have a DBA create those two and grant SELECT, INSERT and UPDATE on them: etlmanage db "
            f"sql --receipts --dialect {target.server.name}"
        ) from None
    assert found
    if found[1] > receipts.FORMAT:
        raise DatabaseError(
            f"The receipts in {target} have format {found[1]}, and this etlmanage knows only up to "
            f"{receipts.FORMAT}. Upgrade etlmanage on this machine."
        )
    return found[0]

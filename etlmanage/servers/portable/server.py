"""The `Server` of the portable path."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from etlmanage.errors import Locked
from etlmanage.servers.base import Server
from etlmanage.servers.faults import Fault
from etlmanage.servers.portable.target import PortableTargetPart

if TYPE_CHECKING:
    from etlmanage.servers.portable.columns import TableColumns
    from etlmanage.servers.portable.reads import PortableReader
    from etlmanage.values.rules import Zone

_FAULTS = {
    "08": Fault.OUTAGE,
    "23": Fault.CONSTRAINT,
    "25P02": Fault.ABORTED,
    "28": Fault.NO_LOGIN,
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "42501": Fault.NO_RIGHT,
    "42S02": Fault.NO_TABLE,
    **dict.fromkeys(("53", "57", "58", "HY001", "HY008"), Fault.OUTAGE),
}
"""By SQLSTATE, or by its class."""


class Portable(Server):
    """A server of which only SQLAlchemy's dialect is known. Subclasses know more."""

    target_class: ClassVar[type[PortableTargetPart]] = PortableTargetPart

    def __init__(self) -> None:
        self.target = self.target_class(self, read_columns=self.columns)

    def columns(self, connection: sa.Connection, table: sa.TableClause) -> TableColumns:
        from etlmanage.servers.portable.columns import TableColumns

        return TableColumns(connection, table)

    def reader(
        self, connection: sa.Connection, query: sa.Select[Any], table: sa.TableClause | None
    ) -> PortableReader:
        columns = self.columns(connection, table) if isinstance(table, sa.TableClause) else None
        return self.reader_class()(connection, query, columns)

    def reader_class(self) -> type[PortableReader]:
        from etlmanage.servers.portable.reads import PortableReader

        return PortableReader

    def session_zone(self, connection: sa.Connection, owner: str) -> Zone | None:
        from etlmanage.values.rules import Zone

        return Zone(owner=owner, name="an unknown zone", rules=None)

    def engine_options(self, url: sa.URL, *, writes: bool) -> dict[str, Any]:
        options = super().engine_options(url, writes=writes)
        dialect: Any = url.get_dialect()
        if writes and issubclass(dialect.get_pool_class(url), sa.QueuePool):
            options["max_overflow"] = -1  # each worker holds a connection
        return options

    def fault(self, error: BaseException) -> Fault:
        state = str(getattr(error, "sqlstate", None) or next(iter(error.args), ""))
        if len(state) != 5:  # it is no SQLSTATE
            return Fault.OTHER
        return _FAULTS.get(state) or _FAULTS.get(state[:2], Fault.OTHER)

    def add_if_absent(
        self, connection: sa.Connection, table: sa.Table, row: Mapping[str, Any]
    ) -> None:
        has_same_key = [column == row[column.name] for column in table.primary_key]
        existing = sa.select(*table.primary_key).where(*has_same_key)
        if connection.execute(existing).all():
            return
        try:
            with connection.begin_nested():
                connection.execute(sa.insert(table).values(row))
        except DBAPIError as error:
            if not self.breaks_constraint(error):
                raise
            if not connection.execute(existing).all():
                raise Locked(
                    f"Another process is writing the same row of {table.name}. Wait for it to "
                    "finish, or end it if it is frozen, then run again."
                ) from None

    def autocommits(self, driver: Any) -> bool:
        return getattr(driver, "autocommit", None) is True  # the trial finds the others

    @contextmanager
    def schema_lock(self, connection: sa.Connection, *, control: bool) -> Iterator[None]:
        yield
        connection.commit()


server = Portable()

"""`etlmanage db upgrade` and `db sql`: creating, migrating and printing the schema."""

from __future__ import annotations

from etlmanage.control.base import Base
from etlmanage.errors import UsageError
from etlmanage.ledger.schema import revisions
from etlmanage.ledger.schema.tables import REVISION
from etlmanage.model.frozen import frozen
from etlmanage.servers import server_named
from etlmanage.targets.sql.receipts import tables_sql


@frozen
class Upgraded:
    database: str
    before: str | None
    """The schema's revision; None for an empty database."""
    after: str
    has_talend_view: bool
    """False where a table or another view is named job_instance_status."""


class DbCommands(Base):
    def upgrade(self) -> Upgraded:
        """Create or migrate the control database, as a job's first use would, and its views."""
        from etlmanage.ledger.schema import migrate

        database = self._locate(create=True)
        before = revisions.revision(database)
        revisions.upgrade(database)
        return Upgraded(
            database=database.name,
            before=before,
            after=REVISION,
            has_talend_view=not self._read(migrate.has_foreign_talend_object),
        )

    def schema_sql(
        self, server: str | None = None, *, talend: bool = False, receipts: bool = False
    ) -> str:
        """The script that makes an empty database a control database. Connects to nothing.

        `server` defaults to the URL's kind. With `talend`, only the view job_instance_status.
        With `receipts`, the tables that a target needs instead.
        """
        from etlmanage.ledger.schema import migrate

        dialect = (server or "").strip().lower()
        kind = self._locate().server if server is None else server_named(dialect)
        if receipts:
            return tables_sql(kind.backend_for(dialect))
        if not hasattr(kind, "control"):
            raise UsageError(
                f"There is no schema for {server!r}. Use one of: sqlite, postgresql, mariadb."
            )
        if talend:
            return migrate.shipped_sql(kind.name, "talend")
        return migrate.shipped_sql(kind.name, "tables", "views", "talend")

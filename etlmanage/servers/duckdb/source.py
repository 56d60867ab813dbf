"""DuckDB as a source."""

from __future__ import annotations

from sqlalchemy import TableClause

from etlmanage.servers.probe import Probe


class DuckProbe(Probe):
    def primary_key(self, table: TableClause) -> list[str]:
        """Read it from DuckDB itself, since the dialect reflects none."""
        name = self.connection.dialect.identifier_preparer.format_table(table)
        query = "SELECT name FROM pragma_table_info(?) WHERE pk"
        return [column for (column,) in self.rows(query, (name,))]

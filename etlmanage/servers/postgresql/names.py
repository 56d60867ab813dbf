"""The names of tables, spelled as PostgreSQL itself reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from etlmanage.servers.sql_text import NamePart


def qualified_name(connection: Connection, table: Any) -> str:
    """Spell a table's name for `to_regclass`, without the "%%" that a statement would need."""
    return connection.dialect.identifier_preparer.format_table(table).replace("%%", "%")


def name_as_written(name: Sequence[NamePart]) -> str:
    """Spell a name from a script's SQL again, with quotes where the script had them."""
    return ".".join(_quoted(part.text) if part.is_quoted else part.text for part in name)


def _quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'

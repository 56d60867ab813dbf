"""MariaDB as a target."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnClause, Connection, CursorResult, TableClause, update

from etlmanage.servers.mariadb.transaction import MariaTransaction
from etlmanage.servers.sql_text import NamePart, Syntax
from etlmanage.servers.target import TargetPart
from etlmanage.servers.transaction import LoadTransaction

if TYPE_CHECKING:
    from etlmanage.servers.definitions import Definition
    from etlmanage.servers.inserts import Inserter

_WRITTEN_TABLE = re.compile(
    r"(?:(?:insert|replace|update|delete)(?:\s+(?:low_priority|high_priority|delayed|quick|ignore"
    r"|into|from)\b)*|load\s+data\b.*?\binto\s+table)\s*((?:`[^`]+`|[\w$.])+)",
    re.IGNORECASE | re.DOTALL,
)
_SCHEMAS_WITH_KEYS_TO_OTHERS = """
    SELECT DISTINCT constraint_schema FROM information_schema.referential_constraints
    WHERE unique_constraint_schema <> constraint_schema
"""
_TABLES_WITHOUT_TRANSACTIONS = (
    "SELECT t.table_schema, t.table_name, t.table_schema = DATABASE()"
    " FROM information_schema.tables t"
    " JOIN information_schema.engines e ON e.engine = t.engine"
    " WHERE e.transactions <> 'YES' AND t.table_schema NOT IN"
    " ('mysql', 'information_schema', 'performance_schema', 'sys')"
)


class _BufferedCursor:
    """Stands in for a streaming cursor, with the rows that it had left."""

    def __init__(self, cursor: Any) -> None:
        self._rows = iter(cursor.fetchall())
        self.close = cursor.close

    def fetchmany(self, size: int | None) -> list[Any]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return self.fetchmany(None)


class MariaTargetPart(TargetPart):
    has_transactional_ddl = False
    enforces_foreign_keys = "SELECT @@foreign_key_checks"
    # BEGIN NOT ATOMIC only opens a block. DDL commits by itself, except on temporary tables.
    ends_transaction = re.compile(
        TargetPart.ends_transaction.pattern.replace("begin", r"begin(?!\s+not\s+atomic)")
        + r"|(alter|rename|truncate|lock|grant|revoke|analyze|optimize|repair|flush|xa)\b"
        + r"|(create(\s+or\s+replace)?|drop)\b(?!(\s+or\s+replace)?\s+temporary\b)",
        re.IGNORECASE,
    )

    syntax = Syntax(
        literal=r"'(?:[^'\\]|''|\\.)*'",
        # In double quotes stands a literal or, with ANSI_QUOTES, a name.
        quoted_name=r'`(?:[^`]|``)*`|"(?:[^"\\]|""|\\.)*"',
        # What stands between /*! and */ is run, so only those marks are passed over.
        line_comment=r"(?:--(?=\s)|#)[^\n]*|/\*M?!\d*|\*/(?!\*)",
    )

    def transaction(self, connection: Connection) -> LoadTransaction:
        return MariaTransaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.mariadb.inserts import MariaInserter

        return MariaInserter(connection, table)

    def definition(
        self, connection: Connection, table: TableClause, *, is_same_server: bool
    ) -> Definition:
        from etlmanage.servers.mariadb.definitions import MariaDefinition

        return MariaDefinition(connection, table, is_same_server=is_same_server)

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        settings = connection.exec_driver_sql("SELECT DATABASE(), @@lower_case_table_names")
        default_schema, ignores_case = settings.one()
        *qualifiers, table = (part.text for part in name)
        schema = qualifiers[-1] if qualifiers else None
        qualified = f"{schema or default_schema}.{table}"
        return qualified.lower() if ignores_case else qualified

    def keeps_snapshot(self, connection: Connection) -> bool:
        return "COMMITTED" not in connection.get_isolation_level()

    def finish_stream(self, result: CursorResult[Any]) -> None:
        if result.cursor is not None:  # the driver would throw the remaining rows away
            buffered: Any = _BufferedCursor(result.cursor)
            result.cursor = buffered

    def schemas_with_foreign_keys(self, connection: Connection) -> list[str]:
        return list(connection.exec_driver_sql(_SCHEMAS_WITH_KEYS_TO_OTHERS).scalars())

    def tables_without_transactions(self, connection: Connection) -> frozenset[str]:
        rows = connection.exec_driver_sql(_TABLES_WITHOUT_TRANSACTIONS).all()
        names = set()
        for schema, table, is_default_schema in rows:
            names.add(f"{schema}.{table}")
            if is_default_schema:
                names.add(table)
        return frozenset(map(str.lower, names))

    def written_table(self, sql: str, at: int) -> str | None:
        match = _WRITTEN_TABLE.match(sql, at)
        return match[1].replace("`", "") if match else None

    def stamp(
        self,
        connection: Connection,
        table: TableClause,
        column: ColumnClause[Any],
        id: int,
        rows: int,
    ) -> None:
        statement = update(table).where(column.is_(None)).values({column: id})
        limit_option = f"{connection.dialect.name}_limit"  # "mysql_limit" or "mariadb_limit"
        connection.execute(statement.with_dialect_options(**{limit_option: rows}))

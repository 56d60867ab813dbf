"""SQL Server as a target."""

from __future__ import annotations

import re

import sqlalchemy as sa

from etlmanage.servers.portable.mssql.transaction import SqlServerTransaction
from etlmanage.servers.portable.statements import ENDINGS
from etlmanage.servers.portable.target import PortableTargetPart
from etlmanage.servers.portable.transaction import FlaggedTransaction
from etlmanage.servers.sql_text import Syntax

_TO_SAVEPOINT = r"rollback\s+tran(saction)?[ \t]+[\w@\[]"
"""A rollback to a savepoint, for which T-SQL has no TO. The name cannot be a transaction's,
because a script cannot begin one."""


class SqlServerTargetPart(PortableTargetPart):
    syntax = Syntax(quoted_name=r'"(?:[^"]|"")*"|\[(?:[^\]]|\]\])*\]', nests_comments=True)
    errors_abort = False
    # Its DDL is part of the transaction.
    ends_transaction = re.compile(f"(?!{_TO_SAVEPOINT}){ENDINGS}", re.IGNORECASE)

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return SqlServerTransaction(connection, self._server)

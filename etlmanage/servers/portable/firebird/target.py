"""Firebird as a target."""

from __future__ import annotations

import re

import sqlalchemy as sa

from etlmanage.servers.portable.firebird.transaction import FirebirdTransaction
from etlmanage.servers.portable.statements import ENDINGS
from etlmanage.servers.portable.target import PortableTargetPart
from etlmanage.servers.portable.transaction import FlaggedTransaction


class FirebirdTargetPart(PortableTargetPart):
    errors_abort = False
    ends_transaction = re.compile(rf"{ENDINGS}|set\s+transaction\b", re.IGNORECASE)

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return FirebirdTransaction(connection, self._server)

    def keeps_snapshot(self, connection: sa.Connection) -> bool:
        return False

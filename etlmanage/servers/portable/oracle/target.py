"""Oracle as a target."""

from __future__ import annotations

from etlmanage.servers.portable.target import PortableTargetPart


class OracleTargetPart(PortableTargetPart):
    errors_abort = False

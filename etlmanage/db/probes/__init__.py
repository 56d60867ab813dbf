"""What each kind of server can tell about a source column and about its open transactions."""

from __future__ import annotations

from importlib import import_module

from sqlalchemy import Connection

from etlmanage.db.probes.base import CannotTell, ColumnFacts, OpenWork, Probe, Shape
from etlmanage.db.urls import server_of

__all__ = ["CannotTell", "ColumnFacts", "OpenWork", "Probe", "Shape", "probe_for"]


def probe_for(connection: Connection) -> Probe:
    server = server_of(connection)
    if not server.can_control:
        return Probe(connection)
    probe: Probe = import_module(f"{__name__}.{server.name}").ServerProbe(connection)
    return probe

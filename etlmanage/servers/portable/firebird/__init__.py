"""What the portable path knows of Firebird and of firebird-driver."""

from etlmanage.servers.portable.firebird.server import server

__all__ = ["server"]
